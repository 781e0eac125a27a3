"""Clients that shorten a conversation when it overflows the context have to recognise the error."""

import pytest


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("client", "exception"), [("langchain", "ContextOverflowError"), ("litellm", "ContextWindowExceededError")]
)
def test_an_overlong_prompt_raises_the_clients_own_exception(current, failing, client, exception, stream):
    assert exception in current(f"overflow.{client}", f"{failing.openai}/v1", "word " * 9000, stream)
