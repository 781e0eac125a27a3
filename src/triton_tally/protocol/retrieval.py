"""The two Triton models that read texts and generate nothing. They are served, counted and billed alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from triton_tally.protocol.description import EmbeddingDescription, RerankDescription, RetrievalDescription
from triton_tally.protocol.tensors import EMBEDDING_INPUTS, EMBEDDING_OUTPUTS, RERANK_INPUTS, RERANK_OUTPUTS, Tensor


@dataclass(frozen=True, eq=False)
class RetrievalModel:
    name: str  # in Triton
    kind: str  # of its usage records
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    texts: str  # the input with the list of texts
    counts: str  # the output with the tokens of each
    description: type[RetrievalDescription]

    @property
    def model_setting(self) -> str:
        return f"{self.kind}_model"

    @property
    def price_setting(self) -> str:
        return f"{self.kind}_price"


EMBEDDINGS = RetrievalModel(
    "embeddings",
    "embedding",
    EMBEDDING_INPUTS,
    EMBEDDING_OUTPUTS,
    "input_text",
    "num_input_tokens",
    EmbeddingDescription,
)
RERANK = RetrievalModel(
    "rerank", "rerank", RERANK_INPUTS, RERANK_OUTPUTS, "documents", "input_token_len", RerankDescription
)
RETRIEVAL_MODELS = {model.name: model for model in (EMBEDDINGS, RERANK)}
