"""`make perf`: NVIDIA's perf_analyzer against a running server."""
