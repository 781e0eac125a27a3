"""Texts to vectors."""

from triton_tally.embed.embedder import Embedder
from triton_tally.triton.retrieval import RetrievalStub


class TritonPythonModel(RetrievalStub):
    model_class = Embedder
