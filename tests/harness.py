"""Starts the real server with `tally serve`, and talks to it as a user would."""

import contextlib
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as grpc

ROOT = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TALLY = [sys.executable, "-m", "triton_tally"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """The server answered with an error."""


def tally(*arguments, env=None, **options):
    command = [*TALLY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, **options)


def build(model, engine, output, *flags, env=None):
    done = tally("build-engine", "--model", model, "--engine", engine, "--output", output, *flags, env=env)
    assert done.returncode == 0, done.stderr
    return output


def free_ports(count):
    """Below the range that outgoing connections take, so none is gone by the time the server binds it."""
    ports = []
    while len(ports) < count:
        port = 10000 + int.from_bytes(os.urandom(2), "big") % 20000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += [port] * (port not in ports)
    return ports


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


class Answer:
    """A request's responses, joined."""

    def __init__(self, responses):
        self.responses = responses
        self.chunks = [r["text_output"][0].decode() for r in responses if "text_output" in r]
        self.text = "".join(self.chunks)

    def __getitem__(self, name):
        """A tensor over all responses, as a flat list."""
        return [value for r in self.responses if name in r for value in r[name].ravel().tolist()]

    def last(self, name):
        value = self.responses[-1][name].item()
        return value.decode() if isinstance(value, bytes) else value

    @property
    def ids(self):
        return self["output_ids"]

    @property
    def log_probs(self):
        return np.array(self["output_log_probs"])

    @property
    def finish_reason(self):
        return self.last("finish_reason")


class Call:
    """One request on a gRPC stream of its own, through tritonclient. Types come from the server's metadata."""

    def __init__(self, server, inputs, model="ensemble", outputs=(), parameters=None):
        self._client = grpc.InferenceServerClient(server.grpc)
        self._results = queue.SimpleQueue()
        types = {i.name: i.datatype for i in self._client.get_model_metadata(model).inputs}
        tensors = [tensor(name, types[name], value) for name, value in inputs.items()]
        self._client.start_stream(lambda result, error: self._results.put((result, error)))
        requested = [grpc.InferRequestedOutput(name) for name in outputs] or None
        self._client.async_stream_infer(
            model, tensors, outputs=requested, parameters=parameters, enable_empty_final_response=True
        )

    def next(self):
        """A response's tensors, and whether it carries the final flag."""
        result, error = self._results.get(timeout=300)
        if error:
            self.cancel()
            raise Refused(error.message())
        response = result.get_response()
        tensors = {output.name: result.as_numpy(output.name) for output in response.outputs}
        return tensors, response.parameters["triton_final_response"].bool_param

    def answer(self):
        responses, final = [], False
        while not final:
            tensors, final = self.next()
            responses.append(tensors)
        self._client.close()
        return Answer(responses)

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


def tensor(name, datatype, value):
    if not isinstance(value, np.ndarray):
        value = (
            json.dumps(value)
            if name in ("messages", "tools", "chat_template_kwargs") and not isinstance(value, str | bytes)
            else value
        )
        values = list(value) if isinstance(value, list | tuple) else [value]
        value = np.array(
            [[v.encode() if isinstance(v, str) else v for v in values]], grpc.triton_to_np_dtype(datatype)
        )
    return grpc.InferInput(name, list(value.shape), datatype).set_data_from_numpy(value)


class Server:
    """`grpc` is HOST:PORT. `http`, `metrics_url` and `openai` are URLs, the last without /v1."""

    def __init__(self, *flags, env=None, gateway=True, command=TALLY, cwd=None):
        self.ports = dict(zip(("http", "grpc", "metrics", "openai"), free_ports(4), strict=True))
        self.grpc = f"127.0.0.1:{self.ports['grpc']}"
        self.http, self.openai = (f"http://127.0.0.1:{self.ports[name]}" for name in ("http", "openai"))
        self.metrics_url = f"http://127.0.0.1:{self.ports['metrics']}/metrics"
        ports = [
            f"--{name}-port={port if gateway or name != 'openai' else 0}" for name, port in self.ports.items()
        ]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", *ports, *map(str, flags)],
            env=os.environ | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until_ready(self):
        wait_for(lambda: "Tally is ready" in self.log or self.process.poll() is not None, 500)
        assert self.process.poll() is None, self.log

    def stop(self):
        for number in (signal.SIGTERM, signal.SIGINT):  # the second one skips the grace period
            self.process.send_signal(number)
        self.process.wait(60)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find(self, word):
        """The descendant whose command line has this word, such as a model's name."""
        (found,) = (p for p in self.family() if any(word in part.split("/") for part in p.cmdline()[:4]))
        return found

    def call(self, model="ensemble", outputs=(), parameters=None, **inputs):
        return Call(self, inputs, model, outputs, parameters)

    def generate(self, **inputs):
        return self.call(**inputs).answer()

    def post(self, route, body):
        """The status and body of a request to one of Triton's model routes."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with DIRECT.open(f"{self.http}/v2/models/{route}", data, timeout=300) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.status, error.read()

    def metrics(self):
        """Tally's samples, by their name with labels."""
        with DIRECT.open(self.metrics_url) as reply:
            return {
                name: float(v) for name, v in re.findall(r"^(tally_\S+) (\S+)$", reply.read().decode(), re.M)
            }

    def wait_until_idle(self):
        busy = ("tally_requests_running", "tally_requests_waiting", "tally_cache_blocks_used")
        wait_for(lambda: not any(map(self.metrics().get, busy)))


@contextlib.contextmanager
def serve(*flags, **options):
    server = Server(*flags, **options)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
