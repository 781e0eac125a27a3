"""Every route gets these, and is held to transformers' answer."""

PROMPT = "one 🦊 two 🦊 three 🦊 four"  # the answer has characters that span tokens
TOKENS = 10

QUESTION = "What is the capital of Norway?"
ENDS_ITSELF = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"

TOO_LONG = "a " * 9000
OUTLASTS_DEADLINE = "a " * 1000  # on the `failing` server
