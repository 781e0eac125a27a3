"""Describes a gateway request to the rules of `usage/limits.py`: before it runs, and when it has ended."""

import asyncio
from dataclasses import replace

from msgspec import structs

from triton_tally.gateway.core.errors import renamed
from triton_tally.gateway.core.gateway import gateway_of
from triton_tally.gateway.core.plan import PROMPTS_AT_ONCE, Exchange, RetrievalPlan, TokenizingPlan
from triton_tally.gateway.core.request_id import request_id
from triton_tally.protocol.errors import RequestError
from triton_tally.protocol.limits import asked_max_tokens
from triton_tally.usage.keys import Key
from triton_tally.usage.limits import Demand
from triton_tally.usage.reservations import PartEnding


async def demand_of(exchange: Exchange, key: Key) -> Demand:
    plan, own_id = exchange.plan, request_id(exchange.request.scope)
    if isinstance(plan, TokenizingPlan):  # free, so no budget applies. It needs room for one token of `tpm`
        return Demand(own_id, structs.replace(key, budget_tokens=None), 1, 1, max_tokens=0, prompt_tokens=[1])
    if exchange.target is None:
        demand = Demand(own_id, key, 1, context_length=0, max_tokens=0)
        # No context bounds a list of texts, so where their tokens matter they are always counted.
        return demand if key.budget_tokens is None and key.tpm is None else await counted(exchange, demand)
    inputs = plan.prompts[0]
    max_tokens = asked_max_tokens(inputs)
    context = exchange.target.description.context_length
    return Demand(own_id, key, len(plan.prompts), context, plan.n, max_tokens, inputs.get("min_tokens") or 0)


async def counted(exchange: Exchange, demand: Demand) -> Demand:
    """With the length of each prompt, which only the server can tell."""
    client, prompts, target = gateway_of(exchange.request).client, exchange.plan.prompts, exchange.target
    try:
        if isinstance(exchange.plan, RetrievalPlan):
            model = exchange.plan.served_as
            tokens = int((await client.retrieve(model, prompts[0] | {"tokenize_only": True}))[model.counts].sum())
            return replace(demand, context_length=tokens, prompt_tokens=[tokens])
        assert target
        client, counts = client.for_model(target.ensemble, target.adapter), list[int]()
        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            responses = await asyncio.gather(*map(client.tokenize, prompts[start : start + PROMPTS_AT_ONCE]))
            counts += [response["input_token_len"].item() for response in responses]
        return replace(demand, prompt_tokens=counts)
    except RequestError as error:
        raise renamed(error, exchange.plan.params) from None


def tokens_of(exchange: Exchange) -> int:
    return exchange.usage.prompt_tokens + exchange.usage.completion_tokens


def endings_of(exchange: Exchange) -> list[PartEnding]:
    """The gateway has only the whole request's usage, so the parts that answered get equal shares of it."""
    tokens = tokens_of(exchange)
    if isinstance(exchange.plan, TokenizingPlan):
        return [PartEnding("unrecorded", tokens, exchange.request.state.key.id)]
    share = -(-tokens // max(len(exchange.answered), 1))

    def ending(part: int) -> PartEnding:
        if part in exchange.answered:
            return PartEnding("answered", share)
        if part in exchange.refused:
            return PartEnding("refused")
        return PartEnding("unanswered" if part < exchange.sent else "unsent")

    return [ending(part) for part in range(len(exchange.plan.prompts))]
