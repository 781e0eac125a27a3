"""Picking and scoring tokens from logits, for every engine that leaves this to Tally."""
