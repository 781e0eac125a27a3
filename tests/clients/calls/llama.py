from llama_index.core.llms import ChatMessage
from llama_index.llms.nvidia_triton import NvidiaTriton
from llama_index.llms.openai_like import OpenAILike


def triton(method, prompt, **settings):
    answer = getattr(NvidiaTriton(**settings), method)([ChatMessage(content=prompt)] if "chat" in method else prompt)
    if "stream" in method:
        return "".join(part.delta for part in answer)
    return answer.message.content if "chat" in method else answer.text


def openai(url, prompt, stream, max_tokens, top_logprobs):
    llm = OpenAILike(
        model="ensemble",
        api_base=url,
        api_key="unused",
        is_chat_model=True,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        top_logprobs=top_logprobs,
    )
    messages = [ChatMessage(content=prompt)]
    parts = list(llm.stream_chat(messages, stream_options={"include_usage": True})) if stream else [llm.chat(messages)]
    choices = [choice for part in parts for choice in part.raw.model_dump()["choices"]]
    return {
        "text": parts[-1].message.content,
        "usage": [parts[-1].additional_kwargs[name] for name in ("prompt_tokens", "completion_tokens")],
        "logprobs": [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]],
        "alternatives": [[entry.logprob for entry in row] for row in parts[-1].logprobs or []],
    }
