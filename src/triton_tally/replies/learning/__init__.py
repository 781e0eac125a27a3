"""Learning a family's syntax from the turns that its chat template writes. `choice.py` is the way in."""
