"""`tally batch`, against the real gateway, and against a scripted one for answers that it gives only under strain."""

import json
import re
import signal
import subprocess
import threading
import time
import tracemalloc
import uuid
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.gateway.support import CHAT, COMPLETIONS, says
from tests.harness import TALLY, free_ports, wait_for
from tests.usage.support import Caller
from triton_tally.cli import main
from triton_tally.jobs.batch_input import PendingLines
from triton_tally.jobs.batch_output import Output, Result
from triton_tally.jobs.connection import retry_after


def line(custom_id, url=COMPLETIONS, **body):
    body = {"model": "ensemble", "prompt": f"Héllo {custom_id}"} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_bytes("\n".join(lines).encode(errors="surrogateescape"))

    def arguments(self, url, *flags):
        return ["batch", str(self.input), "--output", str(self.output), "--url", url, *flags]

    def run(self, url, *flags):
        return main(self.arguments(url, *flags))

    @property
    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    @property
    def custom_ids(self):
        return sorted(result["custom_id"] for result in self.results)


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


@contextmanager
def scripted(answer=lambda prompt: (200, {}, {})):
    """A gateway's URL and the prompts that it was sent. `answer` gives a prompt's status, headers and body."""
    prompts = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if self.headers["Authorization"] != "Bearer wrong" else 401, {}, {"data": []})

        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            prompts.append(prompt)
            self.reply(*answer(prompt))

        def reply(self, status, headers, body):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", prompts
        server.shutdown()


def test_each_line_gets_its_answer_or_its_own_error_and_usage_adds_up(batch, replay, tokenizer, capsys):
    bad = {
        "{not json": "Line 4: is not one JSON object",
        "1": "Line 5: must be a JSON object",
        line("a"): "Line 6: custom_id must differ from that of line 1, got 'a'",
        line(None): "Line 7: custom_id must be a string",
        line("u", url="http://example.invalid/v1/completions"): "Line 8: url must be one of",
        line("s", stream=True): "Line 9: body.stream must be false",
        line("latin", prompt="caf\udce9"): "Line 10: is not UTF-8",
        '{"a":' * 100_000: "Line 11: is not one JSON object",
        "[": "Line 12: starts a JSON list",
    }
    hot = line("t", temperature=9)
    batch.write(line("a"), "", line(7, CHAT, prompt=None, messages=says("Hi"), max_tokens=3), *bad, hot)
    assert batch.run(f"{replay.openai}/v1/") == 3

    answers = {result["custom_id"]: result["response"] for result in batch.results if not result["error"]}
    errors = [result["error"]["message"] for result in batch.results if result["error"]]
    assert [sum(error.startswith(start) for error in errors) for start in bad.values()] == [1] * len(errors)
    assert answers.keys() == {"a", 7, "t"}
    assert (answers["t"]["status_code"], answers["t"]["body"]["error"]["param"]) == (400, "temperature")
    assert answers["a"]["body"]["choices"][0]["text"] == "Héllo a"
    assert answers["a"]["status_code"] == 200 and answers["a"]["request_id"].startswith("req_")
    length = len(tokenizer.encode("Héllo a"))
    prompt_tokens = length + answers[7]["body"]["usage"]["prompt_tokens"]
    assert capsys.readouterr().out == (
        "2 succeeded, 10 failed\n"
        f"{prompt_tokens} prompt tokens (0 cached), {length + 1 + 3} completion tokens (0 reasoning)\n"
    )


def test_the_usage_of_the_responses_api_counts_too(batch, replay, capsys):
    batch.write(line("a", "/v1/responses", prompt=None, input="Hi", max_output_tokens=16))
    assert batch.run(replay.openai) == 0
    usage = batch.results[0]["response"]["body"]["usage"]
    assert f"{usage['input_tokens']} prompt tokens (0 cached), 16 completion tokens" in capsys.readouterr().out


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_are_read_as_editors_save_them(batch, encoding, end):
    batch.input.write_bytes(end.join([line("a"), " ", line("b", prompt="x\u2028y"), ""]).encode(encoding))
    with scripted() as (url, prompts):
        assert batch.run(url) == 0
    assert sorted(prompts) == ["Héllo a", "x\u2028y"]


def test_a_run_resumes_wherever_its_output_was_cut(batch):
    batch.write(line("a"), "{bad", line("b"), line("c"))
    with scripted() as (url, prompts):
        batch.run(url, "--concurrency=1")
        whole, sent = batch.output.read_bytes(), list(prompts)
        for length in [*range(0, len(whole), 37), whole.index(b"\n"), len(whole)]:
            batch.output.write_bytes(whole[:length])
            prompts.clear()
            assert batch.run(url, "--concurrency=1") == 3
            assert batch.output.read_bytes() == whole
            assert prompts == sent[whole[:length].count(b'"error":null}') :]


@pytest.mark.parametrize(("number", "is_read"), [(signal.SIGINT, True), (signal.SIGINT, False), (signal.SIGKILL, True)])
def test_an_interrupted_run_neither_repeats_nor_loses_a_line(batch, number, is_read, capsys):
    names, released = [f"{n:02}" for n in range(12)], threading.Event()
    batch.write(*map(line, names))

    def answer(prompt):
        if prompt >= "Héllo 04":
            released.wait(60)
        return 200, {}, {"usage": {"prompt_tokens": 2}}

    with scripted(answer) as (url, prompts):
        with subprocess.Popen([*TALLY, *batch.arguments(url, "--concurrency=2")], stderr=subprocess.PIPE) as process:
            wait_for(lambda: len(prompts) == 6)
            assert batch.run(url) == 1
            assert "Another `tally batch` is writing" in capsys.readouterr().err
            if not is_read:  # as in a pipe to `tee`, which Ctrl+C ends too
                process.stderr.close()
            process.send_signal(number)
            if is_read:
                process.stderr.readline()
            released.set()
        assert process.returncode == (130 if number == signal.SIGINT else -number)
        assert batch.run(url) == 0
    assert batch.custom_ids == names
    assert len(prompts) == 12 + 2 * (number == signal.SIGKILL)  # the two that were open had no result yet
    summary = capsys.readouterr().out
    assert "24 prompt tokens" in summary
    assert re.findall(r"(\d+) ran again", summary) == ["2"] * (number == signal.SIGKILL)
    assert (batch.run(url), capsys.readouterr().out) == (0, summary)


@pytest.mark.slow
def test_after_two_kills_the_summary_and_the_ledger_have_the_same_requests(batch, replay, capsys):
    user = uuid.uuid4().hex  # the database may have records of an earlier test run
    batch.write(*(line(n, user=user, max_tokens=1500, ignore_eos=True) for n in range(3)))
    for concurrency in (2, 3):
        with subprocess.Popen([*TALLY, *batch.arguments(replay.openai, f"--concurrency={concurrency}")]) as process:
            wait_for(lambda concurrency=concurrency: replay.metrics()["tally_requests_running"] == concurrency)
            process.kill()
        replay.wait_until_idle()
    assert batch.run(replay.openai) == 0
    assert re.search(r"3 succeeded.*\n5 ran again", capsys.readouterr().out, re.S)
    client = Caller(replay.openai, "unused")
    for result in batch.results:
        client.usage(result["response"]["request_id"])  # waits for the record
    assert [row["requests"] for row in client.call("/usage/totals?by=user").body if row["user"] == user] == [8]

    batch.output.unlink()
    with scripted() as (url, _):
        batch.run(url)
    assert "ran again" not in capsys.readouterr().out


def test_mended_and_retried_lines_replace_their_errors(batch):
    statuses = iter([200, 500, 200, 200])
    with scripted(lambda prompt: (next(statuses), {}, "")) as (url, prompts):
        batch.write(line("a"), line("b"), line("c")[:-1])
        assert batch.run(url, "--concurrency=1") == 3
        batch.write(line("c"), line("b"), line("a"))
        assert batch.run(url) == 3
        assert batch.run(url, "--retry-failed") == 0
    assert prompts == ["Héllo a", "Héllo b", "Héllo c", "Héllo b"]
    assert batch.custom_ids == ["a", "b", "c"]


def test_an_output_that_is_not_this_batchs_is_left_alone(batch, capsys):
    with scripted() as (url, _):
        batch.write(line("a"))
        batch.run(url)
        batch.write(line("a", prompt="Another"))
        for content, cause in [(batch.output.read_bytes(), "custom_id 'a'"), (line("a").encode(), "not a batch's")]:
            batch.output.write_bytes(content)
            assert batch.run(url) == 1
            assert cause in capsys.readouterr().err
            assert batch.output.read_bytes() == content
    assert set(batch.input.parent.iterdir()) == {batch.input, batch.output}


def test_a_busy_or_absent_server_is_waited_for_as_long_as_it_asks(batch, monkeypatch):
    answers = iter([(429, {"Retry-After": "700"}, {}), (503, {"Retry-After": "2"}, {}), (502, {}, ""), (200, {}, {})])
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr("asyncio.sleep", sleep)
    batch.write(line("a"))
    with scripted(lambda prompt: next(answers)) as (url, _):
        assert batch.run(url) == 0
    assert pauses == [700, 2, 1]
    assert retry_after({"Retry-After": formatdate(time.time() + 1000, usegmt=True)}) == pytest.approx(1000, abs=100)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [(429, "insufficient_quota", "budget"), (401, "invalid_api_key", "TALLY_API_KEY"), (503, "", "does not serve")],
)
def test_what_would_fail_every_line_stops_the_run_and_fails_none(batch, capsys, status, code, cause):
    batch.write(*map(line, "abc"))
    with scripted(lambda prompt: (status if "b" in prompt else 200, {}, {"error": {"code": code}})) as (url, _):
        assert batch.run(url, "--concurrency=1", "--wait-seconds=0") == 1
    printed = capsys.readouterr()
    assert cause in printed.err and "1 succeeded, 0 failed, 2 left" in printed.out
    assert batch.custom_ids == ["a"]


def test_a_wrong_address_or_key_is_named_before_any_line_is_sent(batch, replay, capsys):
    batch.write(line("a"))
    with scripted() as (url, _):
        for flags, cause in [
            ([f"127.0.0.1:{free_ports(1)[0]}"], "Is `tally serve` running?"),
            ([replay.http], "is not a gateway"),
            ([url, "--api-key=wrong"], "wants a valid key"),
        ]:
            assert batch.run(*flags) == 1
            assert cause in capsys.readouterr().err
    assert batch.results == []


def test_neither_the_input_nor_the_output_is_held_in_memory(batch):
    batch.write(*(line(f"{n:0200}") for n in range(2000)))
    tracemalloc.start()
    try:
        for _ in ("the first run", "the one that resumes"):
            with closing(PendingLines(batch.input)) as pending, closing(Output(batch.output)) as output:
                output.resume(pending, retry_failed=False)
                for each in pending:
                    output.write(Result(each.id, each.custom_id, None, None))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(batch.results) == 2000
    assert peak < batch.input.stat().st_size / 10
