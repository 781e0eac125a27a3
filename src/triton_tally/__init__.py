"""Tally: exact token usage and logprobs from a Triton ensemble.

The public surface is the `tally` command, the models and their tensors, the gateway's routes and the
metrics. Every Python module in this package is internal.
"""
