from typing import Literal

import instructor
import openai
import pydantic_ai
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

OPTIONS = {"temperature": 0, "max_tokens": 200}


class Person(BaseModel):
    name: str
    age: int


def with_instructor(url, prompt, stream):
    client = instructor.from_openai(openai.OpenAI(base_url=url, api_key="unused"))
    fields = {"model": "ensemble", "response_model": Person, "messages": [{"role": "user", "content": prompt}]}
    if stream:
        return [part.model_dump() for part in client.create_partial(**fields, **OPTIONS)][-1]
    return client.create(**fields, **OPTIONS).model_dump()


def _agent(url, **options):
    model = OpenAIChatModel("ensemble", provider=OpenAIProvider(base_url=url, api_key="unused"))
    return pydantic_ai.Agent(model, model_settings=OPTIONS, **options)


async def with_pydantic_ai(url, prompt, stream):
    agent = _agent(url, output_type=Person)
    if not stream:
        return (await agent.run(prompt)).output.model_dump()
    async with agent.run_stream(prompt) as run:
        return (await run.get_output()).model_dump()


async def with_a_retry(url, prompt):
    """The first result is sent back with a complaint, so the second request has a call and its result."""
    agent, results = _agent(url, output_type=Person), []

    @agent.output_validator
    def complain_once(person: Person) -> Person:
        results.append(person.model_dump())
        if len(results) == 1:
            raise pydantic_ai.ModelRetry("Check the age.")
        return person

    await agent.run(prompt)
    return results


async def with_a_tool(url, prompt):
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        return "Sunny"

    return (await _agent(url, tools=[weather]).run(prompt)).output
