"""LoRA adapters in the engine, against the peft library."""

import shutil
from pathlib import Path

import pytest

from tests.openvino.test_build import WORKING
from tests.openvino.test_engine import ONE_CONTEXT, greedy
from tests.openvino.tiny import assert_matches, build, random_ids, save_adapter, save_checkpoint
from triton_tally.adapters.peft import load_adapters
from triton_tally.protocol.errors import InvalidRequest
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

FORMAT_1 = Path(__file__).parent / "format-1"
LLAMA_ADAPTERS = {
    "narrow": {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 16, "target_modules": "all-linear"},
    "uneven": {
        "target_modules": ["k_proj", "o_proj", "up_proj"],
        "layers_to_transform": [1],
        "use_rslora": True,
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {r"layers\.1\.mlp\..*": 2},
        "dtype": "bfloat16",
    },
    "half": {"target_modules": r".*\.0\.mlp\.(gate|down)_proj", "dtype": "float16"},
}


def save_all(folder, model, configs):
    """PEFT's model for each adapter's name, and the setting that loads them."""
    references = {name: save_adapter(folder / name, model, seed, **configs[name]) for seed, name in enumerate(configs)}
    return {"": model} | references, tuple(f"{name}={folder / name}" for name in configs)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_llama):
    return save_all(tmp_path_factory.mktemp("adapters"), tiny_llama[0], LLAMA_ADAPTERS)


def run_together(driver, references, prompt, max_tokens=12, **options):
    """One prompt for the base model and each adapter, in the same steps. Returns the tokens that each reused."""
    with driver.paused():
        keys = [driver.submit(greedy(prompt, max_tokens, adapter=name, **options)) for name in references]
    results = [driver.finish(key) for key in keys]
    for reference, result in zip(references.values(), results, strict=True):
        assert_matches(reference, result)
    assert len({round(sum(result.scores.log_probs), 2) for result in results}) == len(results)
    return [result.cached_tokens for result in results]


def test_mixed_batch_matches_peft_with_and_without_a_cached_prefix(start, adapters):
    references, lora = adapters
    driver, prompt = start(lora=lora), random_ids(70, 0)
    assert run_together(driver, references, prompt) == [0] * 5
    assert run_together(driver, references, prompt) == [64] * 5
    with_ids = [update.key for update in driver.history if update.ids]
    assert len(set(with_ids[-5:])) == 5  # they shared their steps
    assert run_together(driver, references, prompt, prompt_log_probs=True) == [0] * 5


@pytest.mark.parametrize("length", [20, 50])
def test_a_beam_step_resumes_only_its_own_adapters_blocks(start, adapters, length):
    references, lora = adapters
    driver, prompt = start(lora=lora), random_ids(length, 0)
    for name, reference in references.items():
        results = [driver.run(greedy([*prompt, last], 1, adapter=name, resumes=True))[0] for last in (1, 2)]
        assert [result.cached_tokens for result in results] == [0, length]
        for result in results:
            assert_matches(reference, result)


def test_preempted_requests_resume_with_their_own_adapter(start, adapters):
    references, lora = adapters
    run_together(start(lora=lora, **ONE_CONTEXT), references, random_ids(40, 0), 150)


def test_base_request_goes_on_as_adapters_join_and_leave_its_steps(start, adapters):
    references, lora = adapters
    driver = start(lora=lora, max_batch_size=2)
    with driver.paused():
        lengths = [("", 60), ("wide", 10), ("", 10), ("narrow", 10), ("unknown", 10)]
        keys = [driver.submit(greedy(random_ids(30, 0), count, adapter=name)) for name, count in lengths]
    *results, unknown = map(driver.finish, keys)
    for result in results:
        assert_matches(references[result.request.adapter], result)
    assert isinstance(unknown.error, InvalidRequest)
    assert "'unknown'" in str(unknown.error)


@pytest.mark.parametrize(
    "model_type", [name if name == "gpt2" else pytest.param(name, marks=pytest.mark.slow) for name in WORKING]
)
def test_architecture_matches_peft(tmp_path, start, model_type):
    model = save_checkpoint(tmp_path / "model", model_type, "bfloat16", **WORKING[model_type])
    configs = {"all": {"r": 8, "target_modules": "all-linear"}}
    configs["attention"] = {"r": 2, "target_modules": r".*\.(c_attn|k_proj|qkv_proj|query_key_value)"}
    references, lora = save_all(tmp_path, model, configs)
    driver = start(build(tmp_path / "model"), lora=lora)
    assert run_together(driver, references, random_ids(70, 0)) == [0] * 3
    assert run_together(driver, references, random_ids(70, 0)) == [64] * 3


def test_released_directory_serves_as_it_is_and_with_adapters(tmp_path, start):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(FORMAT_1 / "model", attn_implementation="eager")
    directory, prompt = EngineDir.open(FORMAT_1 / "engine"), random_ids(40, 0)
    run_together(start(directory), {"": model}, prompt)
    references, lora = save_all(tmp_path, model, {name: LLAMA_ADAPTERS[name] for name in ("narrow", "wide")})
    run_together(start(directory, lora=lora), references, prompt)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("llama", {"intermediate_size": 80}, r"is for another base: .*_proj is .*80.*, and the model's is .*96"),
        ("llama", {"num_key_value_heads": 4}, "is for another base: .*k_proj is 64 by 64, and the model's is 64 by 32"),
        ("phi3", {}, "has weights for .*gate_up_proj, which is no linear module of this model"),
    ],
)
def test_adapter_that_does_not_fit_the_graph_is_refused(tmp_path, start, model_type, changes, reason):
    other = save_checkpoint(tmp_path / "other", model_type, **changes)
    _, lora = save_all(tmp_path, other, {"stray": {"target_modules": "all-linear"}})
    with pytest.raises(TallyError, match=f"^The adapter stray {reason}"):
        start(lora=lora)


@pytest.mark.parametrize("model_type", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_adapters_change_between_the_steps_of_a_request(tmp_path, start, tiny_llama, model_type, kernels):
    model, directory = tiny_llama
    if model_type == "gpt2":  # whose layers never run whole
        model = save_checkpoint(tmp_path / "model", model_type, **WORKING[model_type])
        directory = build(tmp_path / "model")
    configs = {name: {"r": rank, "target_modules": "all-linear"} for name, rank in (("a", 2), ("b", 18))}
    references, lora = save_all(tmp_path, model, configs)
    a, b = load_adapters(Settings(lora=lora), directory).values()
    driver = start(directory, lora_dir=str(tmp_path))
    driver.engine.set_adapters([a, b])
    shutil.rmtree(tmp_path / "b")
    with driver.paused():
        driver.engine.set_adapters([b])  # which gives it another number
        keys = [driver.submit(greedy(random_ids(40, 0), 30, adapter=name)) for name in ("", "b", "a")]
    while not driver.results[keys[1]].ids:
        driver.read()
    with driver.paused():
        driver.engine.set_adapters([a, b])
    *results, unloaded = map(driver.finish, keys)
    for result in results:
        assert_matches(references[result.request.adapter], result)
    assert isinstance(unloaded.error, InvalidRequest)
    assert run_together(driver, references, random_ids(40, 0)) == [32, 0, 32]


def test_reproducible_takes_a_lora_dir_only_where_no_graph_would_change(tmp_path, start, builtin_kernels):
    with pytest.raises(TallyError, match="--reproducible cannot be kept with --lora-dir"):
        start(reproducible=True, lora_dir=str(tmp_path))
