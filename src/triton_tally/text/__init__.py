"""From ids to bytes to text."""
