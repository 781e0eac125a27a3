"""The requests. Fields of type `Raw` reach the ensemble as they came, and are validated there."""

from msgspec import Raw, field

from triton_tally.gateway.core.fields import RequestBody
from triton_tally.gateway.core.inputs import Effort
from triton_tally.protocol.model_names import DEFAULT


class TokenizeRequest(RequestBody, kw_only=True):
    model: str = DEFAULT
    prompt: str | None = None
    messages: Raw = field(default_factory=Raw)
    tools: Raw = field(default_factory=Raw)
    chat_template_kwargs: Raw = field(default_factory=Raw)
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, kw_only=True):
    model: str = DEFAULT
    tokens: list[int]
