"""Running the real tritonserver: finding it, starting it, watching it and cleaning up after it."""
