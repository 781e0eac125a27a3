"""`tally serve`."""

import argparse
import dataclasses
import json
import os
import signal
from contextlib import suppress
from functools import partial

from triton_tally.cli.build_engine import add_model_arguments
from triton_tally.cli.options import add_api_key, add_settings, api_key_from, settings_from
from triton_tally.cli.served_directory import served_directory
from triton_tally.preprocess.template import ChatTemplate
from triton_tally.protocol import shared_memory
from triton_tally.protocol.address import Address
from triton_tally.protocol.errors import TallyError
from triton_tally.server import scratch
from triton_tally.server.binary import find_tritonserver
from triton_tally.server.services import Gateway, Triton
from triton_tally.server.supervisor import Supervisor
from triton_tally.store.directory import EngineDir

_PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    parser.add_argument("--triton-host", metavar="HOST", help="address of Triton's own ports, if not --host")
    for protocol, port in _PORTS.items():
        parser.add_argument(f"--{protocol}-port", type=int, default=port, metavar="N", help="(%(default)s)")
    parser.add_argument("--openai-port", type=int, default=9000, metavar="N", help="0 for no gateway (%(default)s)")
    add_api_key(parser)
    parser.add_argument("--verbose", action="store_true", help="show all of Triton's log")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the supervisor takes over
    settings, binary = settings_from(arguments), find_tritonserver()
    key = api_key_from(arguments)
    # A key guards only the gateway, so with one set, opening that does not open Triton's ports as well.
    triton_host = arguments.triton_host or ("127.0.0.1" if key else arguments.host)
    addresses = {p: Address(f"--{p}-port", triton_host, getattr(arguments, f"{p}_port")) for p in _PORTS}
    openai = Address("--openai-port", arguments.host, arguments.openai_port) if arguments.openai_port else None
    _check_ports([*addresses.values(), *filter(None, [openai])])
    directory = served_directory(arguments, settings)
    # A broken template or an unknown format shows before the engine loads.
    ChatTemplate(directory.manifest, settings.chat_template, settings.reply_format)
    settings = dataclasses.replace(settings, engine_dir=str(directory.path))
    shared_memory.check_free(shared_memory.free_bytes())
    with scratch.claimed() as files:
        environment = os.environ | {"TALLY_API_KEY": key}
        gateway = Gateway(openai, addresses["grpc"], environment, settings, files) if openai else None
        triton = Triton(binary, addresses, settings, files, arguments.verbose)
        # Only TensorRT-LLM has anything to close: its workers.
        close_seconds = 10 if directory.manifest.engine == "trtllm" else 0.2
        Supervisor(triton, gateway, settings.grace_seconds, close_seconds).run(
            partial(_announce, directory, addresses, openai)
        )
    return 0


def _check_ports(addresses: list[Address]) -> None:
    for position, address in enumerate(addresses):
        if not 0 < address.port < 65536:
            raise TallyError(f"{address.flag} must be from 1 to 65535, got {address.port}.")
        if twin := next((other for other in addresses[:position] if other.port == address.port), None):
            raise TallyError(f"{twin.flag} and {address.flag} must differ, got {address.port} for both.")
        address.listen().close()


def _announce(directory: EngineDir, addresses: dict[str, Address], openai: Address | None) -> None:
    request = json.dumps({"text_input": "The capital of France is", "max_tokens": 2, "return_log_probs": True})
    lines = [
        f"Tally is ready: {directory.manifest.model} on {directory.manifest.engine}",
        f"  Triton   http://{addresses['http']}, gRPC {addresses['grpc']}",
        f"  Metrics  http://{addresses['metrics']}/metrics",
        *([f"  OpenAI   http://{openai}/v1, and a page at http://{openai}/"] if openai else []),
        "Try it:",
        f"  curl {addresses['http']}/v2/models/ensemble/generate -H 'Content-Type: application/json' -d '{request}'",
    ]
    with suppress(OSError):  # nobody may be reading
        print("\n".join(lines), flush=True)
