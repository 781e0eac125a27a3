"""Continuous batching over a paged KV cache: sequences, the block pool and the scheduler. It runs no model."""
