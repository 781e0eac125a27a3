"""`/v1/embeddings`."""

import base64
from collections.abc import AsyncGenerator

import numpy as np
from msgspec.json import encode

from triton_tally.client import Client
from triton_tally.gateway.core.errors import renamed
from triton_tally.gateway.openai.schema import EmbeddingRequest
from triton_tally.protocol.errors import InvalidRequest, RequestError, refuse
from triton_tally.settings import Settings


def texts_of(request: EmbeddingRequest, settings: Settings) -> list:
    texts: list = [request.input] if isinstance(request.input, str) else request.input
    if set(map(type, texts)) - {str}:
        # Clients that send ids make them with OpenAI's tokenizer, so they would embed some other text.
        raise InvalidRequest("input must be text: token ids are not supported", "input")
    limit = settings.max_embedding_inputs
    if not 1 <= len(texts) <= limit:
        raise refuse("input", f"must hold from 1 to {limit} texts (max_embedding_inputs)", len(texts))
    return texts


async def embed(client: Client, request: EmbeddingRequest, texts: list[str], model: str) -> AsyncGenerator[bytes, None]:
    try:
        response = await client.embeddings({"input_text": texts, "return_num_input_tokens": True})
    except RequestError as error:
        raise renamed(error, {"input_text": "input"}) from None
    vectors, tokens = response["embedding"], int(response["num_input_tokens"].sum())
    if request.dimensions not in (None, vectors.shape[1]):
        raise refuse("dimensions", f"must be this model's {vectors.shape[1]}", request.dimensions)
    data = [
        {"object": "embedding", "index": index, "embedding": _written(vector, request.encoding_format)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    yield encode({"object": "list", "data": data, "model": model, "usage": usage})


def _written(vector: np.ndarray, encoding_format: str) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
