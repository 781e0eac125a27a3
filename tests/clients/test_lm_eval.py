import pytest

from tests.harness import SMOL


@pytest.fixture(scope="module")
def expected(current):
    return current("evaluation.scores", "hf", pretrained=SMOL, dtype="float32")


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 5}, {"num_concurrent": 4}], ids=["one at a time", "batched", "concurrent"]
)
def test_log_likelihoods_equal_the_hf_backends(current, smol, expected, options):
    url = f"{smol.openai}/v1/completions"
    scores = current("evaluation.scores", "local-completions", model=SMOL, base_url=url, **options)
    assert len(scores) == 12
    assert [score for score, _ in scores] == pytest.approx([score for score, _ in expected], abs=1e-2)
    assert [is_greedy for _, is_greedy in scores] == [is_greedy for _, is_greedy in expected]
    assert {is_greedy for _, is_greedy in scores} == {True, False}
