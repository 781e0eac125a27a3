import argparse
import sys
import tempfile
from pathlib import Path

from scripts.fleet import checks
from scripts.fleet.replicas import Replicas
from testbed.haproxy import find_haproxy, router
from testbed.postgresql import PostgreSQL, find_programs

REPLICAS = 3
FLAGS = ("--cache-mib=256", "--prices=input=0.15,cached_input=0.03,output=0.6", "--no-request-log")
CHECKS = (
    checks.conversations_find_their_cache,
    checks.a_rolling_restart_fails_no_request,
    checks.the_feed_adds_up_after_a_kill,
)


def main() -> int:
    description = "Run three replicas behind the router, and check them. Any flag is passed to each `tally serve`."
    _, flags = argparse.ArgumentParser(prog="make fleet ARGS=", description=description).parse_known_args()
    if not (find_haproxy() and find_programs()):
        sys.exit("make fleet needs HAProxy and PostgreSQL: apt install haproxy postgresql")
    all_hold = True
    with (
        tempfile.TemporaryDirectory() as folder,
        PostgreSQL() as postgresql,
        Replicas(REPLICAS, [*FLAGS, *flags], postgresql.new_database(), Path(folder)) as replicas,
        router(replicas.urls) as url,
    ):
        print(f"{REPLICAS} replicas are behind {url}", flush=True)
        for check in CHECKS:
            holds, text = check(replicas, url)
            print(f"  {'ok    ' if holds else 'FAILED'} {text}", flush=True)
            all_hold &= holds
    return 0 if all_hold else 1


sys.exit(main())
