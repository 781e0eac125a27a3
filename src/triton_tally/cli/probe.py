"""`tally probe`: Triton reports ready even when a Python stub has died, so this sends real requests."""

import argparse
import asyncio
import json
from contextlib import aclosing

from msgspec.structs import asdict

from triton_tally.cli.options import add_url
from triton_tally.client import Client
from triton_tally.protocol.errors import TallyError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--timeout", type=float, default=5, metavar="SECONDS", help="(%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    try:
        print(json.dumps(asyncio.run(_probe(arguments.url, arguments.timeout))))
    except asyncio.TimeoutError:
        raise TallyError(f"Triton at {arguments.url} did not answer within {arguments.timeout:g} s.") from None
    return 0


async def _probe(url: str, timeout: float) -> dict[str, object]:
    async with aclosing(Client(url)) as client:
        server, embeddings = await asyncio.wait_for(client.probe(), timeout)
    return asdict(server) | asdict(embeddings)
