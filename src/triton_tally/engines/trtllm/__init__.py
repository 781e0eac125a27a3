"""TensorRT-LLM's LLM API, on compiled TensorRT engines and on its PyTorch backend."""
