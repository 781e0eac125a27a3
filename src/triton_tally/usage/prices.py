"""What a million tokens cost, and exact arithmetic with that."""

import re
from dataclasses import astuple, dataclass
from decimal import Context, Decimal, localcontext
from functools import lru_cache

from triton_tally.protocol.retrieval import RetrievalModel
from triton_tally.runtime.errors import TallyError
from triton_tally.settings import Settings, flag

NAMES = ("input", "cached_input", "output")
EXACT = Context(prec=100)  # more digits than any price times any count has
_PRICE = re.compile(r"(\d{1,12}(\.\d{0,18})?|\.\d{1,18})(e-?\d)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Prices:
    input: Decimal
    cached_input: Decimal
    output: Decimal

    def cost(self, prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Decimal:
        with localcontext(EXACT):
            prompt = (prompt_tokens - cached_tokens) * self.input + cached_tokens * self.cached_input
            return (prompt + completion_tokens * self.output).scaleb(-6)

    def __str__(self) -> str:
        return ",".join(f"{name}={plain(price)}" for name, price in zip(NAMES, astuple(self), strict=True))


@lru_cache(1024)
def read_prices(text: str) -> Prices:
    """From `input=0.10,output=0.40`. A missing price is 0, except that cached input then costs as much as input."""
    given: dict[str, Decimal] = {}
    for entry in text.split(","):
        name, _, price = (word.strip() for word in entry.partition("="))
        if name not in NAMES or name in given:
            raise TallyError(
                f"--prices must give each of {', '.join(NAMES)} at most once, as NAME=PRICE, got {text!r}."
            )
        given[name] = read_price(price, f"--prices: {name}")
    uncached = given.get("input", Decimal(0))
    return Prices(uncached, given.get("cached_input", uncached), given.get("output", Decimal(0)))


def read_price(text: str, source: str) -> Decimal:
    if not _PRICE.fullmatch(text):
        raise TallyError(f"{source} must be a number of at least 0, got {text!r}.")
    return Decimal(text)


def stored_prices(text: str) -> str:
    """The setting `prices` in the one spelling that records have. Empty stays empty."""
    return str(read_prices(text)) if text else ""


def retrieval_prices(settings: Settings, model: RetrievalModel) -> str:
    """The setting `embedding_price` or `rerank_price` in the spelling that records have."""
    price = getattr(settings, model.price_setting)
    return stored_prices(f"input={plain(read_price(price, flag(model.price_setting)))}") if price else ""


def plain(amount: Decimal) -> str:
    """Without an exponent or trailing zeros."""
    return f"{amount.normalize(EXACT):f}"
