"""Reading tool calls out of a reply while it arrives. `reader.py` is the way in."""
