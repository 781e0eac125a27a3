"""Adapters through the real server, against the peft library."""

import numpy as np
import openai
import pytest

from tests.gateway.support import Api
from tests.greedy import assert_greedy
from tests.harness import Server, refused, serve
from tests.openvino.tiny import random_ids, save_adapter
from tests.reference import Reference
from tests.usage.support import Caller, make_key

pytestmark = pytest.mark.cpu

ADAPTERS = {
    "pirate": {"r": 4, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]},
    "poet": {"r": 16, "target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj"]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adaptérs")  # a stub's file names may be ASCII


@pytest.fixture(scope="module")
def references(folder, tiny_model, tiny_reference):
    references = {name: Reference(tiny_model) for name in ADAPTERS}
    for seed, (name, reference) in enumerate(references.items()):
        reference.model = save_adapter(folder / name, reference.model, seed, **ADAPTERS[name])
    return {"": tiny_reference} | references


@pytest.fixture(scope="module")
def server(folder, references, tiny_model):
    lora = [f"--lora={name}={folder / name}" for name in ADAPTERS]
    flags = "--database", f"sqlite:///{folder}/usage", "--lora-dir", str(folder), "--gateway-workers=2"
    with serve("--engine=openvino", "--model", tiny_model, *lora, *flags) as server:
        yield server


def assert_scored_by(reference, prompt, ids, log_probs):
    np.testing.assert_allclose(log_probs, reference.log_probs(prompt, ids), atol=1e-3, rtol=0)


def test_requests_at_once_match_peft_with_and_without_a_cached_prefix(server, references):
    prompt = random_ids(70, 0)
    inputs = {"prompt_token_ids": prompt, "max_tokens": 24, "ignore_eos": True, "return_log_probs": True}
    for cached in (0, 64):
        calls = {name: server.call(lora_name=name, **inputs) for name in references}
        answers = {name: call.answer() for name, call in calls.items()}
        assert len({tuple(answer.ids) for answer in answers.values()}) == 3
        for name, answer in answers.items():
            assert answer.last("cached_token_len") == cached
            assert_greedy(references[name].distributions(prompt + answer.ids)[len(prompt) - 1 : -1], answer.ids)
            assert_scored_by(references[name], prompt, answer.ids, answer.log_probs)


def test_beam_searches_at_once_keep_to_their_adapters(server, references):
    prompt = random_ids(30, 1)
    inputs = {"prompt_token_ids": prompt, "max_tokens": 8, "beam_width": 3, "return_log_probs": True}
    calls = {name: server.call(lora_name=name, **inputs) for name in references}
    for name, call in calls.items():
        answer = call.answer()
        assert len(answer.ids) == 8
        assert_scored_by(references[name], prompt, answer.ids, answer.log_probs)


def test_gateways_model_chooses_the_adapter(server, references):
    prompt = random_ids(20, 2)
    with openai.OpenAI(base_url=f"{server.openai}/v1", api_key="unused") as client:
        for name in ADAPTERS:
            answer = client.completions.create(model=name, prompt=prompt, max_tokens=0, echo=True, logprobs=0)
            assert answer.model == name
            assert_scored_by(references[name], prompt[:1], prompt[1:], answer.choices[0].logprobs.token_logprobs[1:])
        with pytest.raises(openai.NotFoundError, match="pilot"):
            client.completions.create(model="pilot", prompt=prompt)


def test_unknown_lora_name_is_refused(server):
    with refused("invalid_request", "lora_name", code="model_not_found", showing="pilot"):
        server.generate(text_input="Ahoy", max_tokens=1, lora_name="pilot")


@pytest.mark.slow
def test_adapter_that_only_the_engine_can_refuse_stops_the_start_by_name(tmp_path, tiny_model, model):
    save_adapter(tmp_path, model, target_modules=["up_proj"])  # of the same hidden size, with a smaller MLP
    server = Server("--engine=openvino", "--model", tiny_model, f"--lora=stray={tmp_path}")
    assert server.process.wait(240) == 1
    assert "The adapter stray is for another base" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


def test_the_usage_record_names_the_model_and_the_adapter(server, tiny_model):
    server.generate(text_input="a", max_tokens=1, lora_name="poet", request_id="poem")
    _, record = Api(server.openai).call("/v1/usage/poem")
    assert (record["model"], record["adapter"]) == (str(tiny_model), "poet")


def test_all_workers_serve_what_one_has_loaded(server, folder, references):
    """It comes last, because the server demands a key from here on."""
    admin, prompt = (
        Caller(server.openai, make_key(f"sqlite:///{folder}/usage", "root", admin=True)[1]),
        random_ids(9, 3),
    )
    for path in ADAPTERS:
        body = {"lora_name": "bard", "lora_path": path, "load_inplace": True}
        assert admin.call("/v1/load_lora_adapter", body).status == 200
        for _ in range(4):
            (choice,) = admin.complete(prompt, model="bard", max_tokens=0, echo=True, logprobs=0).body["choices"]
            assert_scored_by(references[path], prompt[:1], prompt[1:], choice["logprobs"]["token_logprobs"][1:])
    assert admin.call("/v1/unload_lora_adapter", {"lora_name": "bard"}).status == 200
    for _ in range(4):
        assert admin.complete(model="bard", stream=True).status == 404
        assert "bard" not in [card["id"] for card in admin.call("/v1/models").body["data"]]
