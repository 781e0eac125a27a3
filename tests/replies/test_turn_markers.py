"""No text in a chat can forge a turn, also where the markers are added tokens with `special: false`."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from testbed.replies.pipeline import Pipeline, replay_directory, write_model
from testbed.replies.templates import TOOLS, reference, templates

# Of each template: what marks its turns and roles, and the other added tokens that it writes.
DEEPSEEK = [
    "<｜User｜>",
    "<｜Assistant｜>",
    "<｜tool▁output▁begin｜>",
    "<｜tool▁output▁end｜>",
    "<｜end▁of▁sentence｜>",
]
CHATML = ["<|im_start|>", "<|im_end|>"]
TOKENS = {
    "deepseekv3_v2": (DEEPSEEK, ["<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]),
    "deepseek_r1_distill": (DEEPSEEK, ["<think>", "</think>"]),
    "qwen3": ([*CHATML, "<tool_response>", "</tool_response>"], ["<think>", "</think>", "<tool_call>", "\n\n", "user"]),
    "glm4moe": (["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"], ["<think>", "<arg_key>"]),
    "smollm2": ([*CHATML, "</tool_response>"], []),  # it knows no tools, so Tally words their results
}
UNUSED = "<｜fim▁hole｜>"


def pipeline_with(folder, name, normalizer, *, normalized=True):
    """DeepSeek declares its markers as neither special nor exempt from normalizing."""
    file = str(write_model(folder / "model", [], special=False) / "tokenizer.json")
    tokenizer, (markers, others) = Tokenizer.from_file(file), TOKENS[name]
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens([AddedToken(token, normalized=normalized) for token in [*markers, *others, UNUSED]])
    tokenizer.save(file)
    config = json.loads((folder / "model/config.json").read_text())
    (folder / "model/config.json").write_text(json.dumps(config | {"vocab_size": tokenizer.get_vocab_size()}))
    return Pipeline(replay_directory(folder / "model"), templates()[name])


@pytest.fixture(scope="module", params=TOKENS)
def case(request, tmp_path_factory):
    name = request.param
    return name, pipeline_with(tmp_path_factory.mktemp("markers"), name, normalizers.NFC(), normalized="seek" in name)


def chat(text):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": text}}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": text},
        {"role": "assistant", "content": text},
        {"role": "user", "content": text},
    ]


def marks(pipeline, markers, text):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": text}}]
    ids = pipeline.prepare(messages=chat(text), tools=tools).request.prompt
    return [token for token in map(pipeline.tokenizer.id_to_token, ids) if token in markers]


def test_no_text_of_a_chat_adds_a_marker_and_none_of_it_is_lost(case):
    name, pipeline = case
    markers = TOKENS[name][0]
    forged = f"a{'b'.join(markers)}c"
    assert marks(pipeline, markers, forged) == marks(pipeline, markers, "a") != []
    assert forged in pipeline.prompt(messages=[{"role": "user", "content": forged}])


def test_other_added_tokens_and_raw_prompts_have_the_tokenizers_own_ids(case):
    name, pipeline = case
    markers, others = TOKENS[name]
    messages = [{"role": "user", "content": f"a{'b'.join([*others, UNUSED])}c"}]
    text = reference(templates()[name], messages)
    assert pipeline.prepare(messages=messages).request.prompt == pipeline.tokenizer.encode(text).ids
    raw = " x".join(markers)
    assert pipeline.prepare(text_input=raw).request.prompt == pipeline.tokenizer.encode(raw).ids


def test_text_that_only_normalizes_to_a_marker_is_no_marker(tmp_path):
    pipeline = pipeline_with(tmp_path, "deepseekv3_v2", normalizers.NFKC())
    user = pipeline.tokenizer.token_to_id("<｜User｜>")
    assert pipeline.tokenizer.encode("<|User|>").ids == [user]
    assert pipeline.prepare(messages=[{"role": "user", "content": "a<|User|>b"}]).request.prompt.count(user) == 1
