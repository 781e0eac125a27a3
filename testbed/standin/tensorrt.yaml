# A compiled engine with prompt logprobs, and so without a prefix cache.
backend: tensorrt
build_config: {gather_context_logits: true}
