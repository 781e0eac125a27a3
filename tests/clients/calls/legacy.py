from langchain_nvidia_trt.llms import TritonTensorRTLLM
from llama_index.llms import ChatMessage
from llama_index.llms.nvidia_triton import NvidiaTriton


def ask(method, prompts, **settings):
    """One client object answers every prompt, each after the stop request that followed the one before."""
    llm = (TritonTensorRTLLM if method in ("invoke", "stream") else NvidiaTriton)(**settings)
    calls = {
        "complete": lambda prompt: llm.complete(prompt).text,
        "chat": lambda prompt: llm.chat([ChatMessage(content=prompt)]).message.content,
        "invoke": lambda prompt: llm.invoke(prompt),
        "stream": lambda prompt: "".join(llm.stream(prompt)),
    }
    return list(map(calls[method], prompts))
