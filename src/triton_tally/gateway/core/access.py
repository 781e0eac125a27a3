"""Who may call the gateway. Every route that is not public passes `Access.check` before its body is read."""

import hashlib
import hmac

from fastapi import Request

from triton_tally.gateway.core.errors import ApiError


class Access:
    def __init__(self, api_key: str) -> None:
        """With an empty key, everybody may."""
        self._digest = _digest(api_key.encode(errors="surrogateescape")) if api_key else None

    async def check(self, request: Request) -> None:
        if self._digest and not any(hmac.compare_digest(_digest(key), self._digest) for key in keys_of(request)):
            message = "The API key is missing or wrong: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(401, message, code="invalid_api_key")


def keys_of(request: Request) -> list[bytes]:
    """OpenAI's clients send the first header and Anthropic's the second. Claude Code can send both."""
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return [stripped for key in keys if (stripped := key.encode("latin-1").strip())]


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()
