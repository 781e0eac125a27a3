"""`tally gateway`."""

import argparse
import asyncio

from triton_tally.cli.options import add_api_key, add_settings, add_url, api_key_from, settings_from
from triton_tally.gateway.security import check_security_settings
from triton_tally.gateway.server import listen, serve
from triton_tally.runtime.address import Address
from triton_tally.runtime.errors import TallyError
from triton_tally.runtime.run_files import RunFiles

_SETTINGS = (
    "database",
    "journal_dir",
    "request_log",
    "deadline_seconds",
    "grace_seconds",
    "stall_seconds",
    "max_connections",
    "require_keys",
    "cors_origins",
    "ssl_certfile",
    "ssl_keyfile",
    "max_body_bytes",
    "max_prompt_chars",
    "max_json_depth",
    "max_stop_words",
    "max_bias_entries",
    "max_choices",
    "max_prompts",
    "max_embedding_inputs",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    parser.add_argument("--openai-port", type=int, default=9000, metavar="PORT", help="(%(default)s)")
    add_api_key(parser)
    add_settings(parser, *_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    settings, api_key = settings_from(arguments), api_key_from(arguments)
    check_security_settings(settings)
    if not 1 <= arguments.openai_port <= 65535:
        raise TallyError(f"--openai-port must be from 1 to 65535, got {arguments.openai_port}.")
    address = Address("--openai-port", arguments.host, arguments.openai_port)
    with listen(address) as listener:
        if not RunFiles.from_environment():  # `tally serve` has a message of its own
            url = f"{'https' if settings.ssl_certfile else 'http'}://{address.bracketed_host}:{address.port}"
            print(f"Gateway on {url}, for Triton at {arguments.url}", flush=True)
        asyncio.run(serve(listener, arguments.url, settings, api_key))
    return 0
