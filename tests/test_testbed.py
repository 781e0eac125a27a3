"""What the tests, the benchmarks and the soak rely on in their own process."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import grpc

from tests.harness import ROOT


def test_a_process_starts_beside_busy_grpc_clients():
    """In a process of its own, since each fork of one that has loaded torch and the models takes a long time."""
    fresh = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    assert subprocess.check_output([sys.executable, "-m", __name__], cwd=ROOT, env=fresh, text=True) == "{0}\n"


async def keep_calling(address):
    while True:
        async with grpc.aio.insecure_channel(address) as channel:
            with suppress(grpc.RpcError):
                await channel.unary_unary("/no/method")(b"")
        await asyncio.sleep(0.005)


async def exit_statuses():
    server = grpc.aio.server()
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    callers = [asyncio.create_task(keep_calling(address)) for _ in range(4)]
    statuses = set()
    for _ in range(400):  # with gRPC's fork handlers, only a few crash
        await asyncio.sleep(0.01)
        child = await asyncio.to_thread(subprocess.run, ["true"], preexec_fn=os.setpgrp)
        statuses.add(child.returncode)
    for caller in callers:
        caller.cancel()
    await asyncio.wait(callers)
    await server.stop(None)
    return statuses


if __name__ == "__main__":
    print(asyncio.run(exit_statuses()))
