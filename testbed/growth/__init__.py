"""Finding requests whose cost grows faster than their size."""
