# LLM options that choose the PyTorch backend, which is also the default.
backend: pytorch
