# Without --backend, this gives an engine that is built for prompt logprobs.
backend: tensorrt
