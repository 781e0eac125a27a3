"""LoRA adapters: reading them, and refusing those that cannot be served. The engines apply them."""
