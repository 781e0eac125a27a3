# LLM options that choose the PyTorch backend where the library also has the TensorRT one.
backend: pytorch
