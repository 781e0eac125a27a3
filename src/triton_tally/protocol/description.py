"""What a probe learns about the server. It travels as JSON, and `tally probe` prints it."""

import sys

from msgspec import Struct


class ServerDescription(Struct, frozen=True):
    """From the engine step, in `text_output`."""

    model: str
    engine: str
    precision: str
    context_length: int
    open_requests: int
    # A server of the first release leaves these two out, and then they limit nothing.
    capacity: int = sys.maxsize  # sequences that can be open at once: the batch and the queue
    free_shared_memory: int = sys.maxsize  # bytes


class EmbeddingDescription(Struct, frozen=True):
    """From `embeddings`, in `description`."""

    embedding_model: str | None
    open_embedding_requests: int
