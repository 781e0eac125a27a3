import operator
from functools import reduce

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
