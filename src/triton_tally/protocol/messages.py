"""What crosses between the ensemble's steps.

Triton charges for every tensor of every response, so each of these travels packed in one UINT8 tensor.
"""

from typing import Any, Generic, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from triton_tally.protocol.billing import Billing
from triton_tally.protocol.calls import Call
from triton_tally.protocol.engine import EngineRequest, Scores
from triton_tally.protocol.errors import InvalidRequest

ReasoningStart = Literal["optional", "opened"]
"""Whether the model may open a block of reasoning, or the prompt has."""


class OutputOptions(Struct, frozen=True, array_like=True, gc=False):
    """What the client wants to see."""

    tools: bool = False  # the prompt offers some
    top_log_probs: int = 0
    num_input_tokens: bool = False
    num_output_tokens: bool = False
    separate_reasoning: bool = False
    reply_format: str = "plain"
    late_errors_as_text: bool = False
    selected_ids: tuple[int, ...] = ()  # the input `log_prob_token_ids`
    prompt_ranks: bool = False
    separate_tool_calls: bool = False
    deltas: bool = False  # the client asked for a stream, even if beam search answers in one response
    perf_metrics: bool = False
    cost: bool = False


class Times(Struct, array_like=True, gc=False):
    """Of one sequence, in seconds on the engine step's clock. Each is the output of its name, with `_time_ns`."""

    arrival: float
    first_scheduled: float | None = None
    first_token: float | None = None
    last_token: float | None = None


class Tokens(Struct, array_like=True, gc=False):
    """Scored tokens, with as much of what came before as it takes to place them in the text."""

    ids: list[int]
    scores: Scores
    first: bool = True  # no text comes before them
    offset: int = 0  # whole characters before them
    carry: bytes = b""  # the start of a character that earlier tokens left open


class Chunk(Struct, array_like=True, gc=False):
    """From the engine step to postprocessing: one response, which needs no other to be understood."""

    options: OutputOptions
    text: str  # what no stop string and no unfinished character can change any more
    input_len: int = 0
    output_len: int = 0
    cached_len: int = 0
    new_len: int = 0
    cum_log_prob: float = 0.0
    tokens: Tokens | None = None
    prompt: Tokens | None = None
    finish_reason: str | None = None
    ack_id: bytes = b""  # for postprocessing to acknowledge: see `acks.py`
    error: str = ""  # a tagged error, in place of all else
    sequence_index: int | None = None  # only where the job has several sequences
    reasoning: str = ""  # like `text`, with `separate_reasoning`
    reasoning_len: int = 0
    matched_stop: str = ""
    matched_stop_id: int | None = None
    ids: list[int] | None = None  # in place of `tokens`, where they are not scored
    prompt_ids: bytes | None = None  # in place of `prompt`. As INT32, because `tokenize_only` can give millions
    token_strs: dict[int, str] | None = None
    calls: list[Call] | None = None
    called: bool = False  # the reply so far has calls, all of them complete
    times: Times | None = None
    cost: str = ""


class Generate(Struct, frozen=True, omit_defaults=True, tag=True):
    """On the way, the prompt is a tensor of its own."""

    request: EngineRequest
    stops: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()  # those of the request's end ids that came as `stop_token_ids`
    keeps_stop: bool = False  # the stop string, or the stop id's text, stays in the text
    token_ids: bool = False  # report ids even without logprobs
    stream: bool = False
    echo: bool = False
    options: OutputOptions = OutputOptions()
    reasoning: ReasoningStart | None = None  # None: the reply has none
    tool_policy: bytes = b""  # the calls to read. As JSON, since a schema's numbers may not fit MessagePack
    sequences: int = 1  # independent samples of the request
    group: str = ""  # see the input `request_group`
    billing: Billing = Billing()
    notify_admission: bool = False

    def with_prompt(self, prompt: list[int]) -> "Generate":
        return replace(self, request=replace(self.request, prompt=prompt))


class Probe(Struct, frozen=True, tag=True):
    """Asks for the server's description."""


class Cancel(Struct, frozen=True, tag=True):
    group: str
    billing: Billing = Billing()  # a gateway's grant says which error its client got


class Tokenize(Struct, frozen=True, tag=True):
    """For `tokenize_only` and `detokenize_only`. Preprocessing has done the work, and the answer is passed on."""

    answer: Chunk


Job = Generate | Probe | Cancel | Tokenize
"""From preprocessing to the engine step."""

M = TypeVar("M")


class Codec(Generic[M]):
    def __init__(self, kind: Any, tensor: str) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(kind)
        self._tensor = tensor

    def pack(self, message: M) -> np.ndarray:
        return np.frombuffer(msgspec.msgpack.encode(message), np.uint8)[None]

    def unpack(self, tensor: np.ndarray) -> M:
        try:
            return self._decoder.decode(tensor.tobytes())
        except msgspec.DecodeError as error:
            message = f"{self._tensor} is not what the step before writes ({error}): call `ensemble` instead"
            raise InvalidRequest(message, self._tensor) from None


JOBS: Codec[Job] = Codec(Job, "JOB")
CHUNKS: Codec[Chunk] = Codec(Chunk, "CHUNK")
