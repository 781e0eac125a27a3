"""OpenAI's API over the ensemble's tensors. It loads no tokenizer and counts nothing itself.

A request is read by `body`, checked by `fields` against `schema`, and turned into ensemble inputs by `chat`
or `completions`. `choice_runner` runs one ensemble request for each prompt, and `reply` sends the result.
"""
