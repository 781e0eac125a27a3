"""The flag with which a command is pointed at one of a server's models."""

import argparse


def add_name(parser: argparse.ArgumentParser, default: str = "by default the first model") -> None:
    parser.add_argument("--name", help=f"one of the server's models or adapters; {default}")
