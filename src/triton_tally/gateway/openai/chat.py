"""`/v1/chat/completions`."""

from msgspec import Raw
from msgspec.json import encode

from triton_tally.client import Response
from triton_tally.gateway.core.choice_runner import Plan
from triton_tally.gateway.core.fields import decode_field
from triton_tally.gateway.core.tools.reader import Call, CallReader
from triton_tally.gateway.openai import logprobs
from triton_tally.gateway.openai.choice import OUTPUTS, Choice, Json
from triton_tally.gateway.openai.sampling import PARAMS, answer_schema, guide_inputs, sampling_inputs
from triton_tally.gateway.openai.schema import ChatRequest
from triton_tally.protocol.errors import InvalidRequest, refuse
from triton_tally.protocol.tools import Tool, ToolPolicy, tool_policy
from triton_tally.settings import Settings
from triton_tally.text.families.table import FAMILIES

_OUTPUTS = (*OUTPUTS, "reasoning_output", "reply_format")


def plan_chat(request: ChatRequest, settings: Settings) -> Plan:
    if request.top_logprobs is not None and not request.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    schema = answer_schema(request.response_format)
    tools = decode_field("tools", request.tools, list[Tool]) if request.tools else []
    policy = tool_policy(
        tools, request.tool_choice, parallel=request.parallel_tool_calls, has_format=schema is not None
    )
    inputs = sampling_inputs(request, settings) | guide_inputs(schema)
    inputs |= {
        "messages": bytes(request.messages),
        "chat_template_kwargs": _template_variables(request),
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "separate_reasoning": request.separate_reasoning,
        "return_log_probs": request.logprobs or None,
        "num_top_log_probs": request.top_logprobs,
    }
    params = PARAMS | {"num_top_log_probs": "top_logprobs"}
    if policy:
        if not request.separate_reasoning:
            raise refuse("separate_reasoning", "must be true with tools, as a call in reasoning is no call", False)
        choice = request.tool_choice if isinstance(request.tool_choice, str) else encode(request.tool_choice)
        inputs |= {"tools": bytes(request.tools), "tool_choice": choice, "parallel_tool_calls": policy.parallel}
        if policy.forced or schema is None:
            params |= {"guided_decoding_guide": "tools", "guided_decoding_guide_type": "tool_choice"}
    choices = [ChatChoice(index, request.logprobs, policy) for index in range(request.n)]
    return Plan(request, [inputs], choices, _OUTPUTS + (logprobs.CHAT_OUTPUTS if request.logprobs else ()), params)


def _template_variables(request: ChatRequest) -> bytes | None:
    """`chat_template_kwargs`, which wins over what the request's own fields add to it."""
    effort, thinks = request.reasoning_effort, request.enable_thinking
    if effort is None and thinks is None:
        return bytes(request.chat_template_kwargs) or None
    given = decode_field("chat_template_kwargs", request.chat_template_kwargs or Raw(b"{}"), dict[str, Raw])
    switch = given.get("enable_thinking", effort != "none" if thinks is None else thinks)
    added = {"enable_thinking": switch, "thinking": switch}  # the second is DeepSeek's name for it
    return encode(added | ({"reasoning_effort": effort} if effort else {}) | given)


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, index: int, scored: bool, policy: ToolPolicy | None) -> None:
        super().__init__(index, logprobs.CHAT_COLUMNS if scored else ())
        self._policy = policy
        self._reader: CallReader | None = None
        self._reasoning: list[str] = []
        self._opened = False

    def add(self, response: Response, entries: logprobs.Columns) -> None:
        super().add(response, entries)
        if "reasoning_output" in response:
            self._reasoning.append(response["reasoning_output"].item().decode())
        if self._policy and "reply_format" in response:
            family = FAMILIES[response["reply_format"].item().decode()]
            self._reader = CallReader(family, self._policy) if family.calls else None

    def whole(self) -> Json:
        text, entries = self._take()
        content, calls = self._read(text, last=True)
        message: Json = {"role": "assistant", "content": content, "refusal": None} | self._take_reasoning()
        if calls:
            message |= {"content": content or None, "tool_calls": [_tool_call(call) for call in calls]}
        return {"index": self.index, "message": message, "logprobs": entries, "finish_reason": self._reason()}

    def deltas(self, *, cut: bool = False) -> list[Json]:
        text, entries = self._take()
        content, calls = self._read(text, last=cut or self.finish_reason is not None)
        deltas = [self._delta(reasoning)] if (reasoning := self._take_reasoning()) else []
        deltas += [self._delta({"content": content})] if content else []
        deltas += [self._delta({"tool_calls": [{"index": c.index, **_tool_call(c)}]}) for c in calls]
        if self.finish_reason:
            deltas.append(self._delta({}, self._reason()))
        # LiteLLM drops a chunk that has logprobs alone, so tokens without text wait for one that says more.
        if entries and entries["content"]:
            if cut and not deltas:
                deltas.append(self._delta({"content": ""}))
            if deltas:
                deltas[0]["logprobs"] = entries
            else:
                self._logprobs = entries
        # The role gets a chunk of its own, as at OpenAI: its client counts an opening chunk's logprobs twice.
        if not self._opened:
            self._opened = True
            deltas.insert(0, self._delta({"role": "assistant", "content": ""}))
        return deltas

    def _add_logprobs(self, entries: logprobs.Columns, response: Response) -> None:
        logprobs.add_chat_entries(entries, response)

    def _read(self, text: str, *, last: bool) -> tuple[str, list[Call]]:
        return self._reader.read(text, last) if self._reader else (text, [])

    def _take_reasoning(self) -> Json:
        """vLLM's clients read the first name, and DeepSeek's the second."""
        text, self._reasoning = "".join(self._reasoning), []
        return {"reasoning": text, "reasoning_content": text} if text else {}

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}

    def _reason(self) -> str | None:
        called = self._reader and self._reader.called
        return "tool_calls" if self.finish_reason == "stop" and called else self.finish_reason


def _tool_call(call: Call) -> Json:
    arguments = "".join(call.arguments)
    if call.name is None:
        return {"function": {"arguments": arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
