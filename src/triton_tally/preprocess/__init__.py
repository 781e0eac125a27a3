"""The `preprocessing` step: from input tensors to a validated job."""
