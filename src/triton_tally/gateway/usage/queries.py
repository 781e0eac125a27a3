"""What a request for a report asks for, and whose usage it may see."""

from fastapi import Request

from triton_tally.protocol.errors import InvalidRequest, refuse


def visible_account(request: Request) -> str | None:
    """The only account whose usage the caller may see, or None for all."""
    key = request.state.key
    return key.account if key and not key.admin else None


def account_filter(request: Request) -> dict[str, list[str]]:
    return {} if (account := visible_account(request)) is None else {"account": [account]}


def whole_number(request: Request, name: str, default: int | None, low: int, high: int) -> int:
    """A query parameter. Without a default it is required."""
    if (text := request.query_params.get(name)) is None:
        if default is None:
            raise InvalidRequest(f"{name} is required", name)
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
        raise refuse(name, f"must be a whole number from {low} to {high}", text)
    return int(text)
