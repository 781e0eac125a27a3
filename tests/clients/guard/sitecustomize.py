"""Python loads this into every client: its sockets may reach 127.0.0.1 and nothing else.

Clients swallow a failed look-up, so each attempt is also written to a file that the tests read.
"""

import os
import sys

_HOST = {
    "socket.getaddrinfo": lambda host, *_: host,
    "socket.gethostbyname": lambda host: host,
    "socket.connect": lambda _, address: address[0] if isinstance(address, tuple) else None,
}


def _check(event, arguments):
    if event in _HOST and (host := _HOST[event](*arguments)) not in (None, "127.0.0.1", b"127.0.0.1"):
        with open(os.environ["STRAY_HOSTS"], "a") as file:
            print(host, file=file)
        raise OSError(f"the tests allow no connection to {host}")


sys.addaudithook(_check)
