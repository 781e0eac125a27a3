import socket

import pytest

from tests.clients.worker import Raised


@pytest.mark.parametrize("connect", ["create_connection", "socket().connect"])
def test_a_client_that_strays_is_stopped_and_noticed(legacy, stray_hosts, connect):
    with socket.create_server(("127.0.0.2", 0)) as other, pytest.raises(Raised, match="allow no connection"):
        legacy("script.run", f"import socket; socket.{connect}({other.getsockname()})")
    assert stray_hosts.read_text() == "127.0.0.2\n"
    stray_hosts.write_text("")
