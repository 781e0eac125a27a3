"""The prompts of one request to Triton are requests of their own here, which share its responses."""

from dataclasses import dataclass

from triton_tally.generate.requests import Responder
from triton_tally.protocol.errors import RequestError
from triton_tally.protocol.messages import Chunk


@dataclass(slots=True)
class _Shared:
    responder: Responder
    open: set[int]
    error: RequestError | None = None  # the first. It goes out when every prompt has ended


@dataclass(frozen=True, slots=True)
class _PromptResponder:
    shared: _Shared
    index: int

    def send(self, chunk: Chunk, *, final: bool) -> None:
        shared, chunk.batch_index = self.shared, self.index
        is_last = final and shared.open == {self.index}
        if is_last and shared.error:
            self.fail(shared.error)
            return
        shared.responder.send(chunk, final=is_last)
        if final:
            shared.open.discard(self.index)

    def fail(self, error: RequestError) -> None:
        shared = self.shared
        shared.error = shared.error or error
        is_last = shared.open == {self.index}
        shared.open.discard(self.index)
        if is_last:
            shared.responder.fail(shared.error)

    def is_cancelled(self) -> bool:
        return self.shared.responder.is_cancelled()


def shared_among(prompts: int, responder: Responder) -> list[Responder]:
    """A responder for each prompt. The last of them to close also closes `responder`."""
    shared = _Shared(responder, set(range(prompts)))
    return [_PromptResponder(shared, index) for index in range(prompts)] if prompts > 1 else [responder]
