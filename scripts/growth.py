"""Looks for requests whose cost grows faster than their size: `python -m scripts.growth`.

Each case runs at one and at ten times a size, in a process of its own with a cap on memory and CPU time.
"""

import argparse
import gc
import os
import resource
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import psutil

from testbed.growth.changes import Case, cases
from testbed.growth.requests import REQUESTS
from testbed.growth.work import MODELS, Stages, encoded
from testbed.replies.pipeline import replay_directory, write_model

_MEMORY_CAP, _SECONDS_CAP = 1 << 30, 10
_MOST_MEGABYTES = 300
_NOISE_SECONDS = 0.1


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: int
    status: int


def cost_of(stages: Stages, path: str, body: bytes) -> Cost:
    memory = psutil.Process().memory_info()
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (memory.vms + _MEMORY_CAP,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS_CAP,) * 2)
        try:
            stages.run(path, body)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    grown = (usage.ru_maxrss << 10) - (memory.rss - memory.shared)
    return Cost(usage.ru_utime + usage.ru_stime, grown >> 20, os.waitstatus_to_exitcode(status))


def fault(stages: Stages, case: Case, size: int) -> str | None:
    large_body = encoded(case.body(10 * size))
    large = cost_of(stages, case.path, large_body)
    if large.status or large.megabytes > _MOST_MEGABYTES:
        return f"{large} for {len(large_body)} bytes"
    if large.seconds < _NOISE_SECONDS:
        return None
    small_body = encoded(case.body(size))
    small, growth = cost_of(stages, case.path, small_body), max(len(large_body) / len(small_body), 10)
    if large.seconds > 1.2 * growth * small.seconds + _NOISE_SECONDS:
        return f"{small} for {len(small_body)} bytes, {large} for {len(large_body)}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=200, help="copies of a part, or 50 times as many characters")
    parser.add_argument("--pairs", type=int, default=300, help="cases with two changes, beside all that have one")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
    with tempfile.TemporaryDirectory() as folder:
        directory = replay_directory(write_model(Path(folder, "model"), [], special=True))
        models = {name: Stages(directory, name) for name in MODELS}
    for stages in models.values():
        for name in REQUESTS:  # fills the caches
            stages.run(Case(name, ()).path, encoded(Case(name, ()).body(1)))
    gc.freeze()  # or a collection in a child would walk, and so copy, all that it inherited
    chosen, faults, start = cases(options.seed, options.pairs), 0, time.monotonic()
    for case, (name, stages) in zip(chosen, cycle(models.items())):
        size = options.size // 10 if case.is_compound else options.size
        if found := fault(stages, case, size):
            print(f"{case} ({name}): {found}", flush=True)
            faults += 1
    print(f"{faults} of {len(chosen)} cases cost too much ({time.monotonic() - start:.0f} s)")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
