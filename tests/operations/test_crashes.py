"""Processes are killed under the real server."""

import contextlib
import http.client
import json
import shutil

import pytest

from testbed import standin
from tests.harness import SMOL, Refused, Server, build, serve, tally, wait_for


@pytest.mark.parametrize(
    "victims", [("tensorrt_llm", "postprocessing", "preprocessing"), ("ensemble_sync", "embeddings", "tritonserver")]
)
def test_streams_end_in_an_error_and_service_returns(victims):
    with serve("--engine=replay", "--replay-step-ms=20") as server:
        for count, victim in enumerate(victims, start=1):
            call = server.call(text_input="a", ignore_eos=True, stream=True)
            call.next()
            body = {"model": "ensemble", "prompt": "a", "ignore_eos": True, "max_tokens": 8000, "stream": True}
            with contextlib.closing(open_stream(server, body)) as reply:
                server.find(victim).kill()
                with pytest.raises(Refused):
                    while True:
                        assert "finish_reason" not in call.next()[0]
                assert server.health() == 503
                rest = reply.read()
            assert b'"error"' in rest
            assert b'"finish_reason":"' not in rest
            wait_for(lambda: server.log.count("tritonserver is back") == count and server.health() == 200)  # noqa: B023
            assert victim in server.log
            assert server.generate(text_input="a").text == "a"


def open_stream(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.ports["openai"], timeout=60)
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json", "Connection": "close"}
    )
    reply = connection.getresponse()
    assert reply.readline().startswith(b"data: ")
    return reply


def test_a_killed_gateway_returns_and_triton_goes_on():
    with serve("--engine=replay", "--replay-step-ms=5") as server:
        bystander = server.call(text_input="a", ignore_eos=True, max_tokens=400)
        body = {"model": "ensemble", "prompt": "a", "ignore_eos": True, "max_tokens": 8000, "stream": True}
        with contextlib.closing(open_stream(server, body)) as reply:
            server.find("gateway").kill()
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                reply.read()
        wait_for(lambda: server.health() == 200)
        assert bystander.answer().finish_reason == "length"
        server.wait_until_idle()
        assert server.metrics()['tally_requests_total{finish_reason="cancelled"}'] == 1


@pytest.mark.slow
def test_repeated_failures_back_off_and_then_exit_with_the_cause(tmp_path):
    directory = build(SMOL, "replay", tmp_path / "engine")
    with serve("--engine-dir", directory, gateway=False) as server:
        shutil.rmtree(directory / "tokenizer")
        server.find("tensorrt_llm").kill()
        assert server.process.wait(200) == 1
    assert [f"restarting in {seconds} s" in server.log for seconds in (0, 1, 2, 4)] == [True] * 4
    assert "Giving up" in server.log.splitlines()[-1]
    assert "is damaged" in server.log.splitlines()[-1]


def test_an_engine_that_fails_to_start_fails_the_load_with_its_cause(tiny_model, tmp_path):
    env = standin.environment("torch-1.3.0")
    directory = build(tiny_model, "trtllm", tmp_path / "engine", env=env)
    server = Server("--engine-dir", directory, env=env | {"STANDIN_FAULT": "start"}, gateway=False)
    assert server.process.wait(200) == 1
    assert "tensorrt_llm did not load" in server.log
    assert "out of memory" in server.log


def test_a_bad_setting_is_one_message():
    done = tally("serve", "--engine=replay", "--replay-step-ms=-1")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "must be a number of at least 0, got '-1'" in done.stderr


@pytest.mark.slow
def test_crashes_of_a_server_that_came_up_never_end_the_run():
    with serve("--engine=replay", gateway=False) as server:
        for crashes in range(1, 10):
            server.find("tritonserver").kill()
            wait_for(lambda: server.log.count("is back") == crashes or server.process.poll())  # noqa: B023
        assert server.generate(text_input="a").text == "a"


def test_no_body_within_the_limit_crashes_triton():
    size = 6 << 20
    nested = b"[" * (size // 2 - 99) + b"1" + b"]" * (size // 2 - 99)
    tensor = b'{"inputs": [{"name": "top_k", "datatype": "INT32", "shape": [1], "data": %b}]}' % nested
    with serve("--engine=replay", f"--max-body-bytes={size}", gateway=False) as server:
        assert b"max_prompt_chars" in server.post("ensemble/generate", {"text_input": "a" * (size - 99)})[1]
        assert b"failed to parse" in server.post("ensemble/generate", b"[" * size)[1]
        assert b"exactly one of" in server.post("ensemble_sync/infer", tensor)[1]
        assert "restarting" not in server.log
