"""Each set of kernels gives transformers' numbers, and Tally's own give the same bits in a step of any shape."""

import numpy as np
import pytest

from tests.openvino.test_adapters import run_together, save_all
from tests.openvino.tiny import assert_matches, build, random_ids, save_checkpoint
from triton_tally.adapters.peft import load_adapters
from triton_tally.engines.paged.blocks import SequenceSlice
from triton_tally.protocol.engine import EngineRequest
from triton_tally.settings import Settings

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu

# No size fills a panel or a vector, one KV head has more queries than a tile, and the window ends within a block.
RAGGED = {
    "hidden_size": 220,
    "intermediate_size": 101,
    "num_attention_heads": 11,
    "num_key_value_heads": 1,
    "head_dim": 20,
    "sliding_window": 45,
    "initializer_range": 0.1,
}
MODELS = {
    "whole layers": ("mistral", "bfloat16", RAGGED),
    "node by node": ("qwen2", "float32", RAGGED | {"sliding_window": None}),
}
# One rank takes more than a vector, and the other adapter leaves out some modules, one of them in a joined matrix.
ADAPTERS = {"all": {"r": 19, "target_modules": "all-linear"}, "few": {"r": 3, "target_modules": ["v_proj", "up_proj"]}}


@pytest.fixture(scope="module", params=MODELS)
def ragged(request, tmp_path_factory):
    import torch

    folder = tmp_path_factory.mktemp("kernels") / "model"
    model_type, dtype, shape = MODELS[request.param]
    model = save_checkpoint(folder, model_type, dtype, **shape)
    for name, weights in model.named_parameters():  # fresh norms are all ones, and fresh biases zero
        if weights.dim() == 1:
            weights.data = (torch.rand_like(weights) + 0.5 * ("norm" in name)).bfloat16().float()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    model = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model, build(folder), request.param


@pytest.fixture(scope="module")
def adapters(ragged, tmp_path_factory):
    return save_all(tmp_path_factory.mktemp("adapters"), ragged[0], ADAPTERS)


def runner_of(directory, lora=()):
    from triton_tally.engines.openvino.runner import Runner

    return Runner(directory.path, 0, 1024, list(load_adapters(Settings(lora=lora), directory).values()))


def logits_in_pieces(runner, ids, size, beside=0, adapter="", adapter_beside=""):
    """With `beside` tokens of another request before each piece in its step."""
    other = [SequenceSlice([7] * beside, 0, range(20, 32), 0, adapter_beside)] * bool(beside)
    pieces = ((start, ids[start : start + size]) for start in range(0, len(ids), size))
    steps = ([*other, SequenceSlice(piece, start, range(15, 0, -1), len(piece), adapter)] for start, piece in pieces)
    return np.concatenate([runner.run(step).copy() for step in steps])


def assert_exact_in_any_step(start, model, directory):
    request = EngineRequest(random_ids(300, 0), 20, log_probs=True, prompt_log_probs=True, top_log_probs=3)
    assert_matches(model, *start(directory).run(request))
    runner = runner_of(directory)
    at_once = logits_in_pieces(runner, request.prompt, 300)
    for size, beside in ((1, 0), (2, 1), (7, 0), (9, 0), (17, 0), (33, 250)):
        np.testing.assert_array_equal(logits_in_pieces(runner, request.prompt, size, beside), at_once)


def assert_adapters_exact_in_any_step(start, directory, references, lora):
    prompt = random_ids(300, 0)
    run_together(start(directory, lora=lora), references, prompt, 3, prompt_log_probs=True)
    runner = runner_of(directory, lora)
    for adapter in ADAPTERS:
        at_once = logits_in_pieces(runner, prompt, 300, adapter=adapter)
        for size, beside, other in ((1, 0, ""), (2, 1, "all"), (7, 2, "few"), (33, 250, "all"), (33, 253, "")):
            np.testing.assert_array_equal(logits_in_pieces(runner, prompt, size, beside, adapter, other), at_once)


def test_own_kernels_are_exact_in_a_step_of_any_shape(start, ragged, own_kernels):
    assert_exact_in_any_step(start, *ragged[:2])


def test_and_with_adapters(start, ragged, adapters, own_kernels):
    assert_adapters_exact_in_any_step(start, ragged[1], *adapters)


@pytest.mark.slow
def test_and_with_only_avx2(start, ragged, adapters, tiny_llama, own_kernels, monkeypatch):
    from triton_tally.engines.openvino.kernels import compiler

    monkeypatch.setattr(compiler, "_AVX512", compiler._AVX2)
    assert_exact_in_any_step(start, *ragged[:2])
    assert_adapters_exact_in_any_step(start, ragged[1], *adapters)
    save_checkpoint(folder := ragged[1].path.with_name("for int8"), "llama")
    build(folder, quantization="INT8")  # its self-check compares the kernels with transformers


def test_rounding_does_not_pile_up_in_a_long_sum(own_kernels, tmp_path):
    import torch

    shape = {"hidden_size": 4096, "num_hidden_layers": 1, "vocab_size": 300, "initializer_range": 0.01}
    model, ids = save_checkpoint(tmp_path / "wide", "llama", **shape).double(), random_ids(20, 0)
    with torch.no_grad():
        exact = model(torch.tensor([ids])).logits[0].numpy()
    errors = logits_in_pieces(runner_of(build(tmp_path / "wide")), ids, 20) - exact
    assert errors.std() / exact.std() < 1e-6  # one chain over all inputs gives 2.3e-6


def test_layers_run_whole_only_where_they_are_llamas(ragged, adapters, own_kernels):
    def own_nodes(graph):
        nodes = graph.request.get_compiled_model().get_runtime_model().get_ops()
        return sum(node.get_rt_info()["layerType"].astype(str) == "Reference" for node in nodes)

    counts = own_nodes(runner_of(ragged[1]).graphs.base), own_nodes(runner_of(ragged[1], adapters[1]).graphs.adapted)
    # In each of two layers there are 5 products and attention, and an adapter adds 2 products to each of 7 modules.
    assert counts == {"whole layers": (2, 2), "node by node": (2 * 6 + 1, 2 * (6 + 2 * 7) + 1)}[ragged[2]]


def test_openvinos_kernels_serve_where_there_is_no_compiler(start, ragged, builtin_kernels, caplog):
    model, directory, _ = ragged
    request = EngineRequest(random_ids(100, 0), 40, log_probs=True, prompt_log_probs=True, top_log_probs=3)
    assert_matches(model, *start(directory).run(request))
    assert "without Tally's kernels" in caplog.text


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "no-such-compiler was not found"),
        ("CXX", "sh -c 'echo out of order >&2; exit 1'", "sh failed: out of order"),
        ("CXX", "c++ 'unclosed", "CXX is no command"),
        ("TALLY_HOME", "/proc/nowhere", "/proc/nowhere"),
    ],
)
def test_the_warning_says_why_they_could_not_be_compiled(
    tiny_llama, own_kernels, tmp_path, monkeypatch, caplog, variable, value, reason
):
    monkeypatch.setenv("TALLY_HOME", str(tmp_path))
    monkeypatch.setenv(variable, value)
    runner_of(tiny_llama[1])
    assert reason in caplog.text
    assert not list(tmp_path.rglob("*.so"))
