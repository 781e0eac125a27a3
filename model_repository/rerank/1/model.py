"""A query and documents to scores."""

from triton_tally.embed.reranker import Reranker
from triton_tally.triton.retrieval import RetrievalStub


class TritonPythonModel(RetrievalStub):
    model_class = Reranker
