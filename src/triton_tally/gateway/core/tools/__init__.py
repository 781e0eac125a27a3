"""Tool calls: what a request offers the model, and how its calls are read out of the text."""
