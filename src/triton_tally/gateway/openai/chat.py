"""`/v1/chat/completions`."""

from functools import partial

from msgspec import Raw

from triton_tally.gateway.core.fields import decode_field
from triton_tally.gateway.core.inputs import CHAT_OUTPUTS, guide_inputs, guide_params, template_variables, tool_inputs
from triton_tally.gateway.core.logprobs import ENTRY_OUTPUTS
from triton_tally.gateway.core.plan import Delta, GenerationPlan, Json, Usage
from triton_tally.gateway.core.tools.reader import Call
from triton_tally.gateway.openai.logprobs import chat_columns
from triton_tally.gateway.openai.sampling import PARAMS, answer_schema, sampling_inputs
from triton_tally.gateway.openai.schema import ChatRequest
from triton_tally.gateway.openai.writer import ChoicesWriter
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.protocol.tools import Tool, tool_policy
from triton_tally.settings import Settings


def plan_chat(request: ChatRequest, settings: Settings) -> GenerationPlan:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    schema = answer_schema(request.response_format)
    tools = decode_field("tools", request.tools, list[Tool]) if request.tools else []
    policy = tool_policy(
        tools, request.tool_choice, parallel=request.parallel_tool_calls, has_format=schema is not None
    )
    if policy and not request.separate_reasoning:
        raise refuse("separate_reasoning", "must be true with tools, as a call in reasoning is no call", False)
    inputs = sampling_inputs(request, settings) | guide_inputs(schema)
    inputs |= tool_inputs(bytes(request.tools), request.tool_choice, policy)
    inputs |= {
        "messages": bytes(request.messages),
        "chat_template_kwargs": template_variables(
            request.chat_template_kwargs, request.reasoning_effort, request.enable_thinking
        ),
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "separate_reasoning": request.separate_reasoning,
        "return_log_probs": request.logprobs or None,
        "num_top_log_probs": request.top_logprobs,
    }
    return GenerationPlan(
        model=request.model,
        prompts=[inputs],
        n=request.n,
        user=request.end_user,
        params=PARAMS | {"num_top_log_probs": "top_logprobs"} | guide_params("response_format", policy),
        stream=request.stream,
        writer=partial(ChatWriter, request),
        outputs=CHAT_OUTPUTS + (ENTRY_OUTPUTS if request.logprobs else ()),
        columns_of=chat_columns if request.logprobs else None,
        tools=policy,
    )


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str, usage: Usage) -> None:
        super().__init__(request, model, usage)
        self._opened: set[int] = set()
        self._held_logprobs: dict[int, list[Raw]] = {}

    def choice(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None} | _reasoning(delta)
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": [_tool_call(call) for call in delta.calls]}
        logprobs = delta.columns or None
        return {"index": delta.index, "message": message, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def chunk_choices(self, delta: Delta) -> list[Json]:
        index = delta.index
        choices = [_chunk_choice(index, _reasoning(delta))] if delta.reasoning else []
        if delta.text:
            choices.append(_chunk_choice(index, {"content": delta.text}))
        for call in delta.calls:
            choices.append(_chunk_choice(index, {"tool_calls": [{"index": call.index, **_tool_call(call)}]}))
        if delta.finish_reason:
            choices.append(_chunk_choice(index, {}, delta.finish_reason))
        # LiteLLM drops a chunk that has logprobs alone, so tokens without text wait for one that says more.
        if entries := self._held_logprobs.pop(index, []) + delta.columns.get("content", []):
            if delta.cut and not choices:
                choices.append(_chunk_choice(index, {"content": ""}))
            if choices:
                choices[0]["logprobs"] = {"content": entries}
            else:
                self._held_logprobs[index] = entries
        # The role gets a chunk of its own, as at OpenAI: its client counts an opening chunk's logprobs twice.
        if index not in self._opened:
            self._opened.add(index)
            choices.insert(0, _chunk_choice(index, {"role": "assistant", "content": ""}))
        return choices


def _chunk_choice(index: int, delta: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _reasoning(delta: Delta) -> Json:
    """vLLM's clients read the first name, and DeepSeek's the second."""
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}


def _tool_call(call: Call) -> Json:
    kind, member = ("custom", "input") if call.is_custom else ("function", "arguments")
    written = {member: "".join(call.arguments)}
    if call.name is None:
        return {kind: written}
    return {"id": call.id, "type": kind, kind: {"name": call.name, **written}}
