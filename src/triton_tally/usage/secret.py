"""An API key's secret and its digest. The gateway needs these without a database too, so this imports no SQLAlchemy."""

import hashlib
import secrets


def new_secret() -> str:
    return f"sk-tally-{secrets.token_hex(32)}"


def digest_of(secret: bytes) -> str:
    """Plain SHA-256. A secret of 256 random bits needs no salt and no slow hash."""
    return hashlib.sha256(secret).hexdigest()
