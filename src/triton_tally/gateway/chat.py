"""`/v1/chat/completions`."""

from triton_tally.client import Response
from triton_tally.gateway import logprobs
from triton_tally.gateway.choice import OUTPUTS, Choice, Json
from triton_tally.gateway.choice_runner import Plan
from triton_tally.gateway.sampling import PARAMS, answer_schema, guide_inputs, sampling_inputs
from triton_tally.gateway.schema import ChatRequest
from triton_tally.gateway.tools.calls import Call, Reader
from triton_tally.gateway.tools.policy import ToolPolicy, tool_policy
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.settings import Settings


def plan_chat(request: ChatRequest, settings: Settings) -> Plan:
    if request.top_logprobs is not None and not request.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    policy, schema = tool_policy(request), answer_schema(request.response_format)
    inputs = sampling_inputs(request, settings) | guide_inputs(policy.schema(schema) if policy else schema)
    inputs |= {
        "messages": bytes(request.messages),
        "tools": bytes(request.tools) if policy else None,
        "chat_template_kwargs": bytes(request.chat_template_kwargs) or None,
        "return_log_probs": request.logprobs or None,
        "num_top_log_probs": request.top_logprobs,
    }
    params = PARAMS | {"num_top_log_probs": "top_logprobs"}
    if policy and policy.forced:
        params |= {"guided_decoding_guide": "tools", "guided_decoding_guide_type": "tool_choice"}
    choices = [ChatChoice(index, request.logprobs, policy) for index in range(request.n)]
    return Plan(request, [inputs], choices, OUTPUTS + (logprobs.CHAT_OUTPUTS if request.logprobs else ()), params)


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, index: int, scored: bool, policy: ToolPolicy | None) -> None:
        super().__init__(index, logprobs.CHAT_COLUMNS if scored else ())
        self._reader = policy.reader() if policy else Reader()
        self._opened = False

    def whole(self) -> Json:
        text, entries = self._take()
        content, calls = self._reader.read(text, last=True)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": [_tool_call(call) for call in calls]}
        return {"index": self.index, "message": message, "logprobs": entries, "finish_reason": self._reason()}

    def deltas(self, *, cut: bool = False) -> list[Json]:
        text, entries = self._take()
        content, calls = self._reader.read(text, last=cut or self.finish_reason is not None)
        deltas = [self._delta({"content": content})] if content else []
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

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}

    def _reason(self) -> str | None:
        return "tool_calls" if self.finish_reason == "stop" and self._reader.called else self.finish_reason


def _tool_call(call: Call) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
