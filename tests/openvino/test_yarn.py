"""A context that YaRN extends past the length that the config declares."""

import pytest

from tests.openvino.tiny import assert_matches, build, random_ids, save_checkpoint
from triton_tally.protocol.engine import EngineRequest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def test_it_matches_transformers_past_the_declared_length(tmp_path, start):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    model = save_checkpoint(tmp_path / "model", "qwen2", max_position_embeddings=64, rope_parameters=rope)
    request = EngineRequest(random_ids(230, 0), 20, log_probs=True, prompt_log_probs=True, top_log_probs=3)
    (result,) = start(build(tmp_path / "model")).run(request)
    assert_matches(model, result)
