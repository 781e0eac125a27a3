"""TensorRT-LLM's LLM API, on its PyTorch backend and on compiled TensorRT engines.

This package is the adapter, which runs in Triton's stub. `build` writes engine directories, and `worker` runs inside
the library's own processes. docs/engines.md has a map.
"""
