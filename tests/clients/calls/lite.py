import litellm

# Without a template LiteLLM asks the hub for one. This one leaves the prompt as it is.
litellm.register_prompt_template("triton/plain", tokenizer_config={"chat_template": "{{ messages[0].content }}"})


def completion(**options):
    answer = litellm.completion(**options)
    return _joined(list(answer) if options.get("stream") else [answer])


async def acompletion(**options):
    answer = await litellm.acompletion(**options)
    return _joined([chunk async for chunk in answer] if options.get("stream") else [answer])


def embedding(**options):
    return [item["embedding"] for item in litellm.embedding(**options).data]


async def aembedding(**options):
    return [item["embedding"] for item in (await litellm.aembedding(**options)).data]


def rerank(**options):
    answer = litellm.rerank(**options)
    return {"results": answer.results, "meta": answer.meta}


def _joined(parts):
    parts = [part.model_dump() for part in parts]
    choices = [choice for part in parts for choice in part["choices"]]
    usage = parts[-1].get("usage") or {}
    return {
        "text": "".join((c.get("delta") or c["message"])["content"] or "" for c in choices),
        "finish_reasons": [c["finish_reason"] for c in choices if c["finish_reason"]],
        "usage": [usage.get("prompt_tokens"), usage.get("completion_tokens")],
        "logprobs": [entry for c in choices if c.get("logprobs") for entry in c["logprobs"]["content"]],
    }
