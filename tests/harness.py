"""Starts Tally, with `tally serve` or in this process, and talks to it as a user would."""

import json
import os
import queue
import re
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException

from testbed.in_process import InProcessTriton, in_process_gateway
from testbed.serving import DIRECT, TALLY, LocalServer
from testbed.serving import free_ports as free_ports
from testbed.serving import wait_for as wait_for
from triton_tally.protocol.errors import RequestError
from triton_tally.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Refused(Exception):
    """The server answered with an error."""


@contextmanager
def refused(kind, field=None, *, code=None, showing=""):
    """The block raises an error of this kind about this field, from a Triton client or in Tally's own code.

    `showing` is a pattern for the values in the message. Its wording belongs to the one test of its rule.
    """
    with pytest.raises((Refused, InferenceServerException, RequestError)) as caught:
        yield caught
    told = caught.value.tagged() if isinstance(caught.value, RequestError) else str(caught.value)
    assert (f"[{kind}:{field}] " if field else f"[{kind}] ") in told, told
    assert not code or told.endswith(f" [{code}]"), told
    assert re.search(showing, told), told


def tally(*arguments, env=None, **options):
    command = [*TALLY, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, **options)


def build(model, engine, output, *flags, env=None):
    done = tally("build-engine", "--model", model, "--engine", engine, "--output", output, *flags, env=env)
    assert done.returncode == 0, done.stderr
    return output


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
        value = np.array([[v.encode() if isinstance(v, str) else v for v in values]], grpc.triton_to_np_dtype(datatype))
    return grpc.InferInput(name, list(value.shape), datatype).set_data_from_numpy(value)


class _Calls:
    def call(self, model="ensemble", outputs=(), parameters=None, **inputs):
        return Call(self, inputs, model, outputs, parameters)

    def generate(self, **inputs):
        return self.call(**inputs).answer()


class InProcess(_Calls, InProcessTriton):
    """The ensemble with no `tritonserver`. After `serve_in_process`, `openai` is its gateway's URL."""


@contextmanager
def serve_in_process(directory, *, gateway=True, **settings):
    settings = Settings(**{"engine_dir": str(directory), "database": "none", "request_log": False} | settings)
    with ExitStack() as stack:
        server = stack.enter_context(closing(InProcess(settings)))
        if gateway:
            server.openai = stack.enter_context(in_process_gateway(server.grpc, settings))
        yield server


class Server(_Calls, LocalServer):
    def health(self):
        """The status of the gateway's /health, or None if there is no answer."""
        try:
            with DIRECT.open(f"{self.openai}/health", timeout=20) as reply:
                return reply.status
        except urllib.error.HTTPError as error:
            with error:
                return error.status
        except OSError:
            return None

    def get(self, route):
        with DIRECT.open(f"{self.http}/v2/models/{route}", timeout=300) as reply:
            return reply.read()

    def post(self, route, body):
        """The status and body of a request to one of Triton's model routes. It goes as a form, as with `curl -d`."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        try:
            with DIRECT.open(f"{self.http}/v2/models/{route}", data, timeout=300) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.status, error.read()


serve = Server
