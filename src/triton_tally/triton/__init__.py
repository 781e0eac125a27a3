"""The glue between Triton's Python backend and the library. Only `configs` imports outside a stub."""
