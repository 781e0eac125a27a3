"""LiteLLM's `rerank`, with each provider whose form the gateway has."""

import pytest

from tests.harness import RERANKER, serve
from tests.retrieval.support import DOCUMENTS, QUERY


@pytest.fixture(scope="module")
def server():
    with serve("--engine=replay", "--rerank-model", RERANKER) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(RERANKER)


@pytest.mark.parametrize(("provider", "path"), [("hosted_vllm", "/v1"), ("jina_ai", ""), ("cohere", "")])
def test_results_equal_sentence_transformers(current, server, reference, provider, path):
    options = {"model": f"{provider}/rerank", "api_base": server.openai + path, "api_key": "unused"}
    answer = current("lite.rerank", query=QUERY, documents=DOCUMENTS, top_n=3, **options)
    assert [(r["index"], r["relevance_score"], r["document"]["text"]) for r in answer["results"]] == [
        (r["corpus_id"], pytest.approx(r["score"], abs=1e-4), r["text"])
        for r in reference.rank(QUERY, DOCUMENTS, top_k=3, return_documents=True)
    ]
    if provider != "cohere":  # which bills by searches, and reads no tokens
        ids = reference.tokenizer([(QUERY, document) for document in DOCUMENTS]).input_ids
        assert answer["meta"]["billed_units"]["total_tokens"] == sum(map(len, ids))
