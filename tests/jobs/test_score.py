"""`tally score`, against transformers and the tokenizers library."""

import asyncio
import json
import math
import os
import random
import subprocess

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, normalizers, processors

from tests.harness import SMOL, TALLY
from triton_tally.cli import main
from triton_tally.jobs.score import windows
from triton_tally.jobs.tokenizing import ids_of

STORY = (
    "Über dem Fjord stand ein Leuchtturm. The keeper climbed its stairs each evening,\n"
    "trimmed the wick, and wrote the weather in a green book. 東京 was far away, and so was the 🦜 he once had."
)


def score(capsys, server, *arguments):
    assert main(["score", "--url", server.openai, "--format=json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.cpu
def test_the_figures_are_those_of_transformers_over_the_same_windows(smol, smol_reference, tmp_path, capsys):
    (tmp_path / "story.txt").write_text(STORY, "utf-8")
    total = score(capsys, smol, tmp_path / "story.txt", "--window=24", "--stride=10")["total"]

    ids, by_position = smol_reference.encode(STORY), {}
    for start in range(0, len(ids) - 1, 10):
        window = ids[start : start + 24]
        for position, value in enumerate(smol_reference.log_probs(window[:1], window[1:]), start + 1):
            by_position.setdefault(position, value)
    logprob = float(sum(by_position.values()))
    size = len(STORY.encode())  # the first token is only half of Ü, which therefore counts
    assert (total["tokens"], total["bytes"]) == (len(ids) - 1, size)
    assert total["logprob"] == pytest.approx(logprob, rel=1e-4)
    assert total["perplexity"] == pytest.approx(math.exp(-logprob / (len(ids) - 1)), rel=1e-3)
    assert total["bits_per_byte"] == pytest.approx(-logprob / math.log(2) / size, rel=1e-4)


def test_texts_of_any_length_and_form_add_up(replay, tokenizer, tmp_path, capsys):
    """`replay` gives each token the logprob -0.5."""
    short, long = "One two\nthree", "Long " + STORY * 300
    (tmp_path / "windows.txt").write_bytes(short.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "set.jsonl").write_text("\n\n".join(json.dumps({"text": text}) for text in (long, "", "One")))
    report = score(capsys, replay, tmp_path / "windows.txt", tmp_path / "set.jsonl")

    lengths = [len(tokenizer.encode(text)) - 1 for text in (short, long)]
    sizes = [len(short) - len("One"), len(long.encode()) - len("Long")]
    assert (report["model"], report["window"], report["stride"]) == (SMOL, 8192, 4096)
    assert [(row["name"].split("/")[-1], row["tokens"], row["bytes"]) for row in report["texts"]] == [
        ("windows.txt", lengths[0], sizes[0]),
        ("set.jsonl:1", lengths[1], sizes[1]),
        ("set.jsonl:3", 0, 0),
        ("set.jsonl:5", 0, 0),
    ]
    assert (report["total"]["logprob"], report["total"]["bytes"]) == (-sum(lengths) / 2, sum(sizes))

    assert main(["score", "--url", replay.openai, str(tmp_path / "windows.txt")]) == 0
    assert "1.649" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"One two", ["--window=8193"], "--window must be at most 8192, the model's context, got 8193"),
        (b"One two", ["--window=8", "--stride=8"], "--stride must be at most 7"),
        (b"One two", ["--name=nobody"], "'nobody'"),
        (b"One", [], "nothing to score"),
        (b"caf\xe9", [], "is not UTF-8 (byte 3)"),
        (b"One two\nthree" + bytes(50), [], "has a NUL in line 2"),
        ("東東 is far".encode("utf-16-le"), [], "UTF-16 with no byte order mark"),
        (b'\n{"body": "One two"}\n{"body": "x"}', [], "looks like JSON Lines: give --field"),
        (b'{"text": "One two\\u0000"}', ["--field=text"], "has a NUL in 'text'"),
        (b'{"body": "x"}', ["--field=text"], "has no string in 'text' (--field). Its fields are ['body']"),
    ],
)
def test_bad_input_is_named(replay, tmp_path, capsys, content, flags, message):
    (tmp_path / "text").write_bytes(content)
    assert main(["score", "--url", replay.openai, str(tmp_path / "text"), *flags]) == 1
    assert message in capsys.readouterr().err


def test_json_lines_in_a_json_file_are_texts_unless_the_whole_is_asked_for(replay, tmp_path, capsys):
    (path := tmp_path / "set.json").write_text('{"text": "One two"}\n{"text": "One two three"}\n')
    assert [row["tokens"] for row in score(capsys, replay, path)["texts"]] == [1, 2]
    assert [row["name"] for row in score(capsys, replay, path, "--whole")["texts"]] == [str(path)]


def test_a_command_whose_reader_has_left_ends_quietly(replay):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TALLY, "generate", "Hello", "--url", replay.grpc], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_windows_score_every_token_but_the_first_once_and_behind_another():
    for length, size, stride in ((n, s, t) for n in range(12) for s in range(2, 8) for t in range(1, s)):
        found = list(windows(length, size, stride))
        assert [i for _, first, end in found for i in range(first, end)] == list(range(1, length))
        assert all(start < first < end <= start + size for start, first, end in found)


def llama_2_kind():
    """It adds BOS and a space, and nothing splits the text before the merges."""
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("a", "a"), ("a", "b"), ("▁", "ab"), (".", "▁")]
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab.", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize("model", [SMOL, "google-t5/t5-small", None])
def test_a_text_read_in_pieces_has_the_ids_of_the_whole(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")) if model else llama_2_kind()
    generator = random.Random(0)

    async def tokenize(text):
        assert len(text) <= 300
        return tokenizer.encode(text).ids

    spaced = [" ", "   ", "\n", "\n\n", "ab", "aaa", ".", "2024", "the", "é", "你好", "🙂", "<|im_end|>"]
    for words in [spaced] * 20 + [["北京", "的", "首都", "。"], ["ab", "a", "1"]]:
        text = "".join(generator.choices(words, k=500))
        assert asyncio.run(ids_of(text, tokenize, piece_chars=100)) == tokenizer.encode(text).ids
