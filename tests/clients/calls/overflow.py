"""What a client raises for a prompt that is too long: the names of the exception's classes."""


def classes_raised(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]
    return []


def langchain(url, prompt, stream):
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(model="ensemble", base_url=url, api_key="unused")
    return classes_raised(lambda: list(llm.stream(prompt)) if stream else llm.invoke(prompt))


def litellm(url, prompt, stream):
    from litellm import completion

    options = {"model": "openai/ensemble", "api_base": url, "api_key": "unused", "stream": stream}
    return classes_raised(lambda: list(completion(messages=[{"role": "user", "content": prompt}], **options)))
