"""What later releases of the library add."""

import pytest

from tests.trtllm.support import NO_HOOK, PROMPT, TORCH_NEW, build, installed, yaml_file
from triton_tally.protocol.engine import EngineRequest, Sampling
from triton_tally.runtime.errors import TallyError

V1_4 = {"STANDIN_VERSION": "1.4.0"}
NO_FLOAT32_HEAD = V1_4 | {"STANDIN_FAULT": "head"}


def test_sampling_inside_the_cuda_graph_is_forbidden(tmp_path):
    with installed(TORCH_NEW, **V1_4), pytest.raises(TallyError, match="enable_in_graph_sampling cannot be set"):
        build(tmp_path / "no-model", tmp_path / "e", llm_options=yaml_file(tmp_path, "enable_in_graph_sampling: true"))


@pytest.mark.parametrize(("variables", "dtype"), [(V1_4, "float32"), (NO_FLOAT32_HEAD, "auto")])
def test_logits_are_float32_where_the_model_has_that(start, reference, variables, dtype):
    running = start(TORCH_NEW, variables=variables)
    assert running.llm.args.lm_head_output_dtype == dtype
    assert running.run(EngineRequest(PROMPT, 3)).ids == reference.greedy(PROMPT, 3)


def test_without_tallys_sampler_seeds_are_the_librarys_where_each_request_has_its_own(start):
    running = start(TORCH_NEW, "disable_overlap_scheduler: false", V1_4 | NO_HOOK)
    requests = [EngineRequest(PROMPT, 8, sampling=Sampling(3.0, seed=seed)) for seed in (1, 2, 1)]
    first, second, again = (result.ids for result in running.together(*requests))
    assert running.runtime.abilities.no_sampler and first == again == running.run(requests[0]).ids != second


def test_on_an_unknown_version_the_start_up_check_decides(start, reference, caplog):
    running = start(TORCH_NEW, variables={"STANDIN_VERSION": "2.0.0", "STANDIN_FAULT": "greedy"})
    assert "2.0.0 is newer than Tally knows" in caplog.text and '"samples": false, "seeds": false' in caplog.text
    assert running.run(EngineRequest(PROMPT, 6, sampling=Sampling(50.0))).ids != reference.greedy(PROMPT, 6)


def test_seeds_that_share_a_generator_are_not_trusted(start):
    assert not start(TORCH_NEW, variables=V1_4 | {"STANDIN_FAULT": "seeds"}).runtime.abilities.seeds


def test_a_failure_in_a_worker_is_named_and_logged_with_its_traceback(start, caplog):
    with pytest.raises(TallyError, match="worker returned error: lm_head_output_dtype='float32' is not supported"):
        start(TORCH_NEW, "lm_head_output_dtype: float32", NO_FLOAT32_HEAD)
    assert "Traceback" in caplog.text and "llmapi/llm.py" in caplog.text


def test_a_value_of_the_wrong_type_is_named(start):
    with pytest.raises(TallyError, match="could not start: stream_interval: Input should be greater than 0"):
        start(TORCH_NEW, "stream_interval: 0")
