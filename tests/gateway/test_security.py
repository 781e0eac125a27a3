"""CORS and TLS."""

import http.client
import json
import ssl
import subprocess
from contextlib import closing, suppress

import pytest

from tests.harness import TALLY, free_ports, wait_for
from triton_tally.cli import main

PAGE = "https://app.example"
COMPLETION = json.dumps({"model": "ensemble", "prompt": "one two", "stream": True})
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key.pem"]
    name = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *name, "-out", "cert.pem"], cwd=folder, check=True)
    lock = ["-in", "key.pem", "-aes128", "-passout", "pass:word", "-out", "locked.pem"]
    subprocess.run(["openssl", "pkey", *lock], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def ask(replay, certificate):
    """Sends a request to a gateway with TLS, CORS and a key, and checks its certificate."""
    (port,) = free_ports(1)
    context = ssl.create_default_context(cafile=certificate / "cert.pem")

    def ask(method, path, body=None, **headers):
        with closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
            connection.request(method, path, body, {name.replace("_", "-"): headers[name] for name in headers})
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def is_up():
        with suppress(ConnectionError):
            return gateway.poll() is not None or ask("GET", "/health/live")

    flags = ["--ssl-certfile=cert.pem", "--ssl-keyfile=key.pem", "--cors-origins=http://b, HTTPS://App.example:443/"]
    command = [*TALLY, "gateway", f"--url={replay.grpc}", f"--openai-port={port}", "--api-key=secret", *flags]
    with subprocess.Popen(command, cwd=certificate) as gateway:
        try:
            wait_for(is_up)
            yield ask
        finally:
            gateway.terminate()


def test_a_listed_origin_can_read_a_stream_and_an_error_over_tls(ask):
    asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization"}
    status, headers, _ = ask("OPTIONS", "/v1/completions", Origin=PAGE, **asked)
    assert (status, headers["access-control-allow-headers"]) == (200, "authorization")
    status, headers, body = ask("POST", "/v1/completions", COMPLETION, Origin=PAGE, **KEY)
    assert (status, headers["access-control-allow-origin"]) == (200, PAGE) and body.endswith(b"data: [DONE]\n\n")
    assert "x-request-id" in headers["access-control-expose-headers"]
    status, headers, _ = ask("POST", "/v1/completions", COMPLETION, Origin=PAGE)
    assert (status, headers["access-control-allow-origin"]) == (401, PAGE)


def test_other_origins_cannot_and_by_default_none_can(ask, replay):
    assert "access-control-allow-origin" not in ask("GET", "/v1/models", Origin="https://else.example", **KEY)[1]
    with closing(http.client.HTTPConnection("127.0.0.1", replay.ports["openai"])) as connection:
        connection.request("GET", "/v1/models", headers={"Origin": PAGE})
        assert "access-control-allow-origin" not in connection.getresponse().headers


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cors-origins=app.example"], "must list origins such as"),
        (["--ssl-keyfile=key.pem"], "--ssl-keyfile needs --ssl-certfile"),
        (["--ssl-certfile=cert.pem"], "--ssl-keyfile its key"),
        (["--ssl-certfile=cert.pem", "--ssl-keyfile=absent.pem"], "Cannot read absent.pem"),
        (["--ssl-certfile=cert.pem", "--ssl-keyfile=locked.pem"], "has a password"),
    ],
)
def test_a_wrong_setting_is_one_sentence(certificate, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(certificate)
    assert main(["gateway", *flags]) == 1
    assert words in capsys.readouterr().err
