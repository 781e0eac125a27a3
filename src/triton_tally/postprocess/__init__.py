"""The `postprocessing` step: from one chunk to the output tensors."""
