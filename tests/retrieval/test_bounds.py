"""However large a request is, the tokenizer and the model get little of it at a time."""

from unittest import mock

import numpy as np
import pytest

from tests.retrieval.support import CONTEXT, outputs_of, words
from triton_tally.embed.embedder import Embedder
from triton_tally.embed.reranker import Reranker
from triton_tally.protocol.errors import PromptTooLong
from triton_tally.settings import Settings

pytestmark = pytest.mark.cpu

STOPS = "." * 3_000_000


@pytest.fixture(scope="module")
def embedder(plain_embedder):
    return Embedder(Settings(embedding_model=plain_embedder))


@pytest.fixture(scope="module")
def reranker(cross_encoder):
    return Reranker(Settings(rerank_model=cross_encoder))


@pytest.fixture
def tokenized():
    """The arguments of each call of a tokenizer."""
    from transformers import PreTrainedTokenizerBase as Base

    with mock.patch.object(Base, "__call__", autospec=True, side_effect=Base.__call__) as call:
        yield call.call_args_list


def test_a_huge_text_is_refused_before_it_is_tokenized(embedder, reranker, tokenized):
    for model, values, field in [
        (embedder, {"input_text": ["a", STOPS]}, "input_text"),
        (reranker, {"query": "a", "documents": [STOPS]}, "documents"),
        (reranker, {"query": STOPS, "documents": ["a"]}, "query"),
    ]:
        with pytest.raises(PromptTooLong, match=f"^{field} must have at most 100000 characters.*got 3000000"):
            model.prepare(values)
    assert not tokenized


def test_only_the_start_of_a_huge_text_is_tokenized_for_truncate(embedder, tokenized):
    got = outputs_of(embedder, input_text=[STOPS, STOPS[: CONTEXT - 2]], truncate=True)["embedding"]
    np.testing.assert_allclose(got[0], got[1], atol=1e-5)
    assert max(sum(map(len, call.args[1])) for call in tokenized) == 100_000


def test_a_long_pair_is_short_before_the_tokenizer_cuts_it(reranker):
    """Or the tokenizer would pair each piece of the query's rest with each piece of the document's."""
    work = reranker.prepare({"query": STOPS[:1000], "documents": [STOPS[:2000]], "truncate": True})
    reranker.count(work)
    assert work.counts == [CONTEXT]
    assert CONTEXT < len(work.rows[0][0]) < len(work.rows[0][1]) < 2 * CONTEXT


def test_work_goes_in_small_batches(save_bert):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(folder := save_bert())
    reference.max_seq_length = 512
    reference.save(folder, create_model_card=False)
    model = Embedder(Settings(embedding_model=folder))
    texts = [*["cat"] * 40, *[words(510)] * 9, *["dog" + " " * 60_000] * 2]
    work, counted, run = model.prepare({"input_text": texts}), [], []
    while not work.is_counted:
        model.count(work)
        counted.append(len(work.counts))
    while not work.is_done:
        model.run([work])
        run.append(len(work.results))
    assert (counted, run) == ([32, 49, 50, 51], [32, 40, 44, 48, 49, 50, 51])
    np.testing.assert_allclose(work.outputs()["embedding"], reference.encode(texts), atol=1e-5)
