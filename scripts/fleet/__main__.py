import argparse
import sys
import tempfile
from pathlib import Path

from scripts.fleet import checks
from scripts.fleet.replicas import Replicas
from testbed.haproxy import find_haproxy, router
from testbed.postgresql import PostgreSQL, find_programs
from triton_tally.cli.options import DEFAULT_MODEL

REPLICAS = 3
FLAGS = ("--cache-mib=256", "--prices=input=0.15,cached_input=0.03,output=0.6", "--no-request-log")
CHECKS = (
    checks.conversations_find_their_cache,
    checks.a_rolling_restart_fails_no_request,
    checks.the_feed_adds_up_after_a_kill,
)


def main() -> int:
    description = "Run three replicas behind the router, and check them. Other flags go to each `tally serve`."
    parser = argparse.ArgumentParser(prog="make fleet ARGS=", description=description, allow_abbrev=False)
    # Left to itself, `tally serve` takes the last model that was built, which may not fit three times.
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder (%(default)s)")
    parser.add_argument("--engine", default="openvino", help="(%(default)s)")
    arguments, others = parser.parse_known_args()
    flags = [f"--model={arguments.model}", f"--engine={arguments.engine}", *FLAGS, *others]
    if not (find_haproxy() and find_programs()):
        sys.exit("make fleet needs HAProxy and PostgreSQL: apt install haproxy postgresql")
    all_hold = True
    with (
        tempfile.TemporaryDirectory() as folder,
        PostgreSQL() as postgresql,
        Replicas(REPLICAS, flags, postgresql.new_database(), Path(folder)) as replicas,
        router(replicas.urls) as url,
    ):
        print(f"{REPLICAS} replicas of {arguments.model} are behind {url}", flush=True)
        for check in CHECKS:
            holds, text = check(replicas, url)
            print(f"  {'ok    ' if holds else 'FAILED'} {text}", flush=True)
            all_hold &= holds
    return 0 if all_hold else 1


sys.exit(main())
