"""TensorRT-LLM's LLM API, on its PyTorch backend and on compiled TensorRT engines.

The engine runs in Triton's stub, and `worker` inside the library's own processes. docs/engines.md has a map.
"""
