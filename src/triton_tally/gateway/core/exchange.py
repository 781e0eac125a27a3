"""One request on its way through the gateway, as `Access.admitted` sees it."""

from dataclasses import dataclass, field

from fastapi import Request

from triton_tally.discovery import Target
from triton_tally.gateway.core.plan import Plan, Usage


@dataclass
class Exchange:
    """A request whose model is known, and what has become of it."""

    request: Request
    plan: Plan
    model: str  # the name that `/v1/models` lists
    target: Target | None  # None for the embedding model
    usage: Usage = field(default_factory=Usage)  # running: what has reached the gateway so far
    sent: int = 0  # how many of the plan's prompts have gone to Triton. They go in order
    answered: set[int] = field(default_factory=set)  # the prompts that have had a response
    refused: set[int] = field(default_factory=set)  # the prompts that got an error instead of their first response
    cutoff: Exception | None = None  # the deadline or the shutdown for which the gateway cancels the request's work
