"""Connections that are idle, half sent, too many or not HTTP."""

import resource
import socket
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.gateway.support import COMPLETIONS, gateway

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "max_tokens": 8000, "stream": True}


@pytest.fixture(scope="module")
def strict(replay):
    with gateway(replay.grpc, "--stall-seconds=1") as started:
        yield started


def connect(started, data=b""):
    connection = socket.create_connection(("127.0.0.1", started.api.port), timeout=30)
    connection.sendall(data)
    return connection


def until_closed(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read()


def test_a_request_that_does_not_arrive_is_a_408(strict):
    first = b"GET /health/live HTTP/1.1\r\nHost: a\r\n\r\n"
    connections = [connect(strict, data) for data in (b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{", first)]
    assert connections[-1].recv(4096).startswith(b"HTTP/1.1 200")
    connections[-1].sendall(HEAD)
    for connection in connections:
        answer = until_closed(connection)
        assert b"HTTP/1.1 408" in answer
        assert b"within 1 s (stall_seconds)" in answer


def test_a_trickle_does_not_keep_a_connection(strict):
    with closing(connect(strict, HEAD + b"X-Slow: ")) as connection, pytest.raises(ConnectionError):
        for _ in range(300):
            connection.sendall(b"a")
            time.sleep(0.1)


def test_an_answer_may_take_longer_than_a_request(strict):
    answer = strict.api.complete("Hi", max_tokens=1500, extra_body={"ignore_eos": True})
    assert answer["usage"]["completion_tokens"] == 1500


def test_what_is_not_http_gets_an_error_with_an_id_and_does_not_flood_the_log(strict):
    for _ in range(200):
        answer = until_closed(connect(strict, b"\x16\x03\x01 nonsense\r\n\r\n"))
    assert answer.startswith(b"HTTP/1.1 400")
    assert b"x-request-id: req_" in answer
    assert len(strict.log.read_text().splitlines()) <= 3


def test_idle_connections_make_way_and_busy_ones_do_not(replay):
    with gateway(replay.grpc, "--max-connections=4") as started, ExitStack() as stack:
        idle = [stack.enter_context(connect(started)) for _ in range(20)]
        streams = [stack.enter_context(started.api.send(COMPLETIONS, ENDLESS).getresponse()) for _ in range(4)]
        assert [stream.status for stream in streams] == [200] * 4
        assert all(until_closed(connection).startswith(b"HTTP/1.1 503") for connection in idle)
        assert b"at most 4 connections (max_connections)" in until_closed(connect(started))
        assert all(stream.readline().startswith(b"data: ") for stream in streams)
    replay.wait_until_idle()


def test_the_soft_limit_on_files_is_raised(replay):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, hard), hard))
    try:
        with gateway(replay.grpc) as started:
            assert psutil.Process(started.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
