"""The glue between Triton's Python backend and the library."""
