"""INT8 builds: what they store, the error that they report, and how they are served."""

import json
from copy import deepcopy
from pydoc_data.topics import topics
from urllib.request import urlopen

import numpy as np
import pytest

from tests.harness import serve
from tests.openvino.test_adapters import LLAMA_ADAPTERS, run_together, save_all
from tests.openvino.test_build import WORKING, scored
from tests.openvino.tiny import assert_matches, build, random_ids, save_checkpoint
from triton_tally.builder.build import build_engine
from triton_tally.cli import main
from triton_tally.cli.served_directory import served_directory
from triton_tally.engines.recipe import BuildOptions
from triton_tally.protocol.engine import EngineRequest
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings
from triton_tally.store.directory import default_path, home

pytest.importorskip("openvino")
pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def int8(tmp_path_factory):
    """A Llama and its INT8 build. Its embeddings are tied, and its down_proj has no whole number of groups."""
    folder = tmp_path_factory.mktemp("int8") / "llama"
    model = save_checkpoint(folder, "llama", "bfloat16", tie_word_embeddings=True, intermediate_size=80)
    return model, build(folder, quantization="INT8")


def stored_matrices(directory):
    """The dequantized matrices, read from the model's files."""
    import openvino as ov

    graph = ov.Core().read_model(directory.path / "model.xml")
    for node in graph.get_ordered_ops():
        if (
            node.get_type_name() == "MatMul"
            and (reshape := node.input_value(1).get_node()).get_type_name() == "Reshape"
        ):
            converts = reshape.input_value(0).get_node().input_values()
            if len(converts) == 2:
                values, scales = (convert.get_node().input_value(0).get_node().data for convert in converts)
                assert (values.dtype, scales.dtype, values.shape[2]) == (np.int8, np.float16, 32)
                yield (values * scales.astype(np.float32)).reshape(len(values), -1)


def with_stored_weights(model, directory):
    """A copy of the model, in which each row of a matrix with whole groups is the nearest of the stored rows."""
    import torch
    from transformers.pytorch_utils import Conv1D

    model, stored = deepcopy(model), list(map(torch.from_numpy, stored_matrices(directory)))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            matrix = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            if matrix.shape[1] % 32 == 0:
                rows = torch.cat([each for each in stored if each.shape[1] == matrix.shape[1]])
                matrix.copy_(rows[torch.cdist(matrix, rows).argmin(1)])
    return model


def test_weights_are_nearer_than_rounding_by_each_groups_largest(int8):
    model, directory = int8
    original = model.lm_head.weight.detach().numpy().reshape(-1, 32)
    stored = with_stored_weights(model, directory).lm_head.weight.detach().numpy().reshape(-1, 32)
    scales = (np.abs(original).max(1, keepdims=True) / 127).astype(np.float16).astype(np.float32) + 1e-30
    plain = np.round(original / scales) * scales
    assert 0 < np.square(stored - original).sum() < 0.9 * np.square(plain - original).sum()


def test_tied_table_is_stored_once(int8):
    model, directory = int8
    assert (directory.manifest.precision, directory.manifest.details["weights"]) == ("INT8", "int8")
    assert directory.manifest.files["model.bin"] < 1.2 * model.num_parameters()


@pytest.mark.parametrize("weight", [0, 1e-7, 60_000])
def test_groups_of_extreme_weights_keep_their_values(tmp_path, weight):
    from triton_tally.engines.openvino import checkpoint, int8

    original = save_checkpoint(tmp_path, "llama")
    original.lm_head.weight.data[0, :32] = weight
    original.save_pretrained(tmp_path)
    int8.quantize(model := checkpoint.load(tmp_path, original.config, trust_remote_code=False))
    np.testing.assert_allclose(model.lm_head.weight[0, :32], weight, rtol=1e-3, atol=3e-8)


def test_only_the_weights_differ_from_transformers_with_and_without_adapters(tmp_path, start, int8, kernels):
    stored = with_stored_weights(*int8)
    references, lora = save_all(tmp_path, stored, {name: LLAMA_ADAPTERS[name] for name in ("narrow", "wide")})
    driver = start(int8[1], lora=lora)
    run_together(driver, references, random_ids(70, 0))
    assert_matches(stored, *driver.run(scored(450, 1)))


@pytest.mark.parametrize(
    "model_type", [name if name == "gpt2" else pytest.param(name, marks=pytest.mark.slow) for name in WORKING]
)
def test_architecture_is_quantized(tmp_path, start, model_type):
    model = save_checkpoint(tmp_path / "model", model_type, "float16", **WORKING[model_type])
    directory = build(tmp_path / "model", quantization="int8")
    references, lora = save_all(tmp_path, with_stored_weights(model, directory), {"all": LLAMA_ADAPTERS["wide"]})
    run_together(start(directory, lora=lora, reproducible=True), references, random_ids(70, 0))


def test_reported_error_is_what_another_text_gets(start, int8):
    import torch
    from tokenizers import Tokenizer

    model, directory = int8
    ids = Tokenizer.from_file(str(directory.tokenizer_file)).encode(topics["types"]).ids[:500]
    (result,) = start(directory).run(EngineRequest(ids, 0, prompt_log_probs=True))
    with torch.no_grad():
        exact = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(499), ids[1:]].numpy()
    errors, reported = np.abs(exact - result.prompt_scores.log_probs), directory.manifest.quantization_error
    assert reported.mean == pytest.approx(errors.mean(), rel=0.3)
    assert errors.max() / 2 < reported.largest < 2 * errors.max()
    assert directory.manifest.details["log_prob_error"] < 1e-3 < reported.mean


def test_what_cannot_be_quantized_is_refused(tmp_path):
    with pytest.raises(TallyError, match="--quantization must be INT8 for the openvino engine, got FP8"):
        build(tmp_path / "model", quantization="FP8")
    save_checkpoint(tmp_path / "model", "llama", hidden_size=40, intermediate_size=40, head_dim=12)
    with pytest.raises(TallyError, match="no matrix whose rows are a multiple of 32 long"):
        build(tmp_path / "model", quantization="INT8")


def test_naming_a_model_serves_it_unquantized(tmp_path, monkeypatch, capsys, int8):
    (tmp_path / "kernels").symlink_to(home() / "kernels")  # so that they are not compiled again
    monkeypatch.setenv("TALLY_HOME", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command runs in pytest's own process
    model = int8[1].manifest.model
    exact = build_engine(model, "openvino", BuildOptions(), lambda _: None)
    assert main(["build-engine", "--engine=openvino", "--model", model, "--quantization=INT8"]) == 0
    capsys.readouterr()
    assert served_directory(model, "openvino", Settings()) == exact
    assert f"--engine-dir {default_path(model, 'openvino', 'INT8')}" in capsys.readouterr().err
    assert served_directory(None, "auto", Settings()).manifest.precision == "INT8"  # the one built last
    assert "This is an INT8 build" in capsys.readouterr().err


@pytest.mark.slow
def test_server_states_its_error_and_verify_holds_it_to_that(tmp_path, int8):
    import torch

    def verify(model):
        status = main(["verify", "--url", server.grpc, "--model", str(model), "--json", str(tmp_path / "out.json")])
        report = json.loads((tmp_path / "out.json").read_text())
        return status, {finding["check"] for finding in report["findings"] if finding["faults"]}, report["tolerance"]

    model, directory = int8
    error = directory.manifest.quantization_error
    similar = save_checkpoint(tmp_path / "similar", "llama", "bfloat16", tie_word_embeddings=True, intermediate_size=80)
    similar.model.norm.weight.data += 0.15 * torch.randn(model.config.hidden_size)
    similar.save_pretrained(tmp_path / "similar")
    with serve("--engine-dir", directory.path) as server:
        (card,) = json.loads(urlopen(f"{server.openai}/v1/models").read())["data"]
        assert card["quantization"] == "INT8"
        assert card["quantization_error"] == {"mean": error.mean, "largest": error.largest, "tokens": 1024}
        assert verify(directory.manifest.model) == (0, set(), pytest.approx(40 * error.mean, rel=0.06))
        assert verify(tmp_path / "similar")[:2] == (1, {"all logprobs on average"})
