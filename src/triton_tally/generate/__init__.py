"""The `tensorrt_llm` step: everything about a running request that no engine needs to know."""
