"""OpenAI's Responses API, without stored conversations."""
