"""How each model family writes reasoning and tool calls.

A family is a declaration, which `learning/` derives from a chat template or finds in `table.py`. The reasoning
splitter, the call reader, the grammars and the text of calls in a prompt all follow from it.
"""
