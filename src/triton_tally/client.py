"""An asyncio gRPC client of the ensemble, for the gateway and the `tally` commands."""

import asyncio
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from triton_tally.protocol import shared_memory
from triton_tally.protocol.description import EmbeddingDescription, ServerDescription
from triton_tally.protocol.errors import InvalidRequest, RequestError, Unavailable, from_tagged, refuse
from triton_tally.protocol.tensors import DTYPES, EMBEDDING_INPUTS, INPUTS, Tensor

Response = dict[str, np.ndarray]
"""Output tensors by name, in their wire shapes. BYTES elements are `bytes`."""

_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # gRPC would otherwise wait up to two minutes before it notices that a server is back.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_LENGTH = struct.Struct("<I")
_CANCEL_SECONDS = 10


class Client:
    """Make it inside a running event loop. Every failure is raised as a `RequestError`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._triton = InferenceServerClient(url, channel_args=_CHANNEL)
        self._cancellations: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        if self._cancellations:
            await asyncio.wait(self._cancellations, timeout=1)
        await self._triton.close()

    aclose = close  # for `contextlib.aclosing`

    async def stream(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] = (), model: str = "ensemble"
    ) -> AsyncGenerator[Response, None]:
        """One request's responses. Closing the generator early (`aclosing`) cancels the request.

        Inputs are Python values by tensor name, and None leaves one out. `outputs` picks a subset, which
        has to include `finish_reason`: a stream that ends without it is an error.
        """
        unfinished = inputs.get("num_return_sequences") or 1
        async with aclosing(self.messages(inputs, outputs, model)) as messages:
            async for message in messages:
                response = outputs_of(message)
                unfinished -= "finish_reason" in response
                yield response
        if unfinished:
            raise Unavailable(f"Triton at {self.url} closed the stream before the generation ended")

    async def messages(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] = (), model: str = "ensemble"
    ) -> AsyncGenerator[Any, None]:
        """Like `stream`, but Triton's `ModelInferResponse` messages as they came."""
        request = {
            "model_name": model,
            "inputs": [_input(INPUTS[n], value, batched=True) for n, value in inputs.items() if value is not None],
            "outputs": [InferRequestedOutput(name) for name in outputs],
        }

        async def once() -> AsyncIterator[dict[str, Any]]:
            yield request

        call = self._triton.stream_infer(once())
        try:
            async for result, error in call:
                if error:
                    raise error
                yield result.get_response()
        except InferenceServerException as error:
            raise self._translate(error) from None
        except grpc.RpcError as error:  # tritonclient converts these everywhere but in a stream
            raise self._translate(InferenceServerException(error.details(), str(error.code()))) from None
        finally:
            call.cancel()

    async def generate(self, inputs: Mapping[str, Any]) -> list[Response]:
        async with aclosing(self.stream(inputs)) as responses:
            return [response async for response in responses]

    def cancel_group(self, group: str) -> None:
        """Cancel a `request_group` in the background. Triton's own cancellation misses what has sent nothing yet."""

        async def cancel() -> None:
            with suppress(RequestError, asyncio.TimeoutError):  # the requests still end at their next response
                await asyncio.wait_for(self.generate({"cancel_group": group}), _CANCEL_SECONDS)

        self._cancellations.add(task := asyncio.create_task(cancel()))
        task.add_done_callback(self._cancellations.discard)

    async def describe(self) -> ServerDescription:
        """By a request through all three steps."""
        return msgspec.json.decode(text_of(await self.generate({"probe": True})), type=ServerDescription)

    async def check_ready(self) -> None:
        """Ask Triton alone, which reaches no stub."""
        try:
            ready = await self._triton.is_server_ready()
        except InferenceServerException as error:
            raise self._translate(error) from None
        if not ready:
            raise Unavailable(f"Triton at {self.url} is not available: it is not ready")

    async def embeddings(self, inputs: Mapping[str, Any]) -> Response:
        tensors = [_input(EMBEDDING_INPUTS[name], value, batched=False) for name, value in inputs.items()]
        return await self._infer("embeddings", tensors)

    async def probe(self) -> tuple[ServerDescription, EmbeddingDescription]:
        """By requests that reach every Python stub of the server.

        A stub that has just died can leave this waiting, so give it a timeout.
        """
        server = await self.describe()
        shared_memory.check_free(server.free_shared_memory)
        await self._infer("ensemble_sync", [_input(INPUTS["probe"], True, batched=False)])
        embeddings = (await self.embeddings({"probe": True}))["description"][0]
        return server, msgspec.json.decode(embeddings, type=EmbeddingDescription)

    async def _infer(self, model: str, tensors: list[InferInput]) -> Response:
        try:
            return outputs_of((await self._triton.infer(model, tensors)).get_response())
        except InferenceServerException as error:
            raise self._translate(error) from None

    def _translate(self, error: InferenceServerException) -> RequestError:
        """Every error of Tally's models has a tag. One without is Triton's own: the request never reached them."""
        message = error.message()
        return from_tagged(message) or Unavailable(f"Triton at {self.url} is not available: {message}")


def text_of(responses: Iterable[Response]) -> str:
    return b"".join(response["text_output"][0] for response in responses).decode()


def _input(tensor: Tensor, value: Any, *, batched: bool) -> InferInput:
    values: list[Any] = [value] if isinstance(value, str | bytes | int | float) else list(value)
    if tensor.dtype == "BYTES":
        try:
            values = [v.encode() if isinstance(v, str) else v for v in values]
        except UnicodeEncodeError as error:
            raise _surrogate(tensor.name, error) from None
    elif "INT" in tensor.dtype and values:
        bounds: np.iinfo = np.iinfo(DTYPES[tensor.dtype])
        for extreme in (min(values), max(values)):
            if not bounds.min <= extreme <= bounds.max:
                raise refuse(tensor.name, f"must be from {bounds.min} to {bounds.max}", extreme)
    with np.errstate(over="ignore"):  # too large a float becomes infinity, which the server refuses by name
        array: np.ndarray = np.array([values] if batched else values, dtype=DTYPES[tensor.dtype])
    return InferInput(tensor.name, list(array.shape), tensor.dtype).set_data_from_numpy(array)


def _surrogate(name: str, error: UnicodeEncodeError) -> InvalidRequest:
    return refuse(name, "must not hold a lone surrogate", error.object[error.start])


def outputs_of(message: Any) -> Response:
    """Like `InferResult.as_numpy` for every output, without its search for each name."""
    response = {}
    for output, raw in zip(message.outputs, message.raw_output_contents, strict=True):
        dtype = output.datatype
        flat = _strings(raw) if dtype == "BYTES" else np.frombuffer(raw, DTYPES[dtype])
        response[output.name] = flat.reshape(output.shape[:])
    return response


def _strings(raw: bytes) -> np.ndarray:
    """tritonclient's own reader builds a format for each element, and there is one for each alternative."""
    strings, end, read_length = [], 0, _LENGTH.unpack_from
    while end < len(raw):
        start = end + 4
        end = start + read_length(raw, end)[0]
        strings.append(raw[start:end])
    return np.array(strings, np.object_)
