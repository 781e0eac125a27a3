import operator
from functools import reduce

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


def openai(url, prompt, stream, max_tokens, top_logprobs):
    llm = ChatOpenAI(
        model="ensemble",
        base_url=url,
        api_key="unused",
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        top_logprobs=top_logprobs,
        stream_usage=True,
    )
    message = reduce(operator.add, llm.stream(prompt)) if stream else llm.invoke(prompt)
    return {
        "text": message.content,
        "usage": [message.usage_metadata[name] for name in ("input_tokens", "output_tokens")],
        "logprobs": message.response_metadata["logprobs"]["content"],
    }


def tool_loop(url, prompt, stream):
    """Over `/v1/responses`: the last answer, and its output tokens."""

    @tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"rain in {city}"

    llm = ChatOpenAI(model="ensemble", base_url=url, api_key="unused", use_responses_api=True).bind_tools([weather])
    history = [("user", prompt)]
    while True:
        message = reduce(operator.add, llm.stream(history)) if stream else llm.invoke(history)
        if not message.tool_calls:
            return message.text, message.usage_metadata["output_tokens"]
        history += [message, *map(weather.invoke, message.tool_calls)]
