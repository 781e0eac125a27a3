"""Runs one call for each line of input, so that a heavy client is imported once for all of its tests."""

import asyncio
import inspect
import json
import os
import sys
import traceback
from importlib import import_module


def call(target, arguments, options):
    module, name = target.split(".")
    result = getattr(import_module(f"{__package__}.{module}"), name)(*arguments, **options)
    return loop.run_until_complete(result) if inspect.iscoroutine(result) else result


loop = asyncio.new_event_loop()
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # clients print
for line in sys.stdin:
    try:
        reply = json.dumps({"result": call(*json.loads(line))})
    except Exception as error:
        traceback.print_exc()
        reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
    print(reply, file=replies, flush=True)
