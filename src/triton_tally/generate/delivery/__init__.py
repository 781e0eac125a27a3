"""Takes each sequence's tokens to its client: `direct` to one of Triton's own, and `channel` to a gateway."""
