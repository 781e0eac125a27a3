"""Running NVIDIA's perf_analyzer on any Linux, and reading what it exports."""
