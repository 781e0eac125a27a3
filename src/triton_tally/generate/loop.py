"""The one thread that waits for work and does it, so that no request's state needs a lock."""

import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

_TICK_SECONDS = 0.1


class Loop:
    """Runs posted calls in order, `send_due` after each of them and whenever `readable` is, and `tick` regularly."""

    def __init__(self, readable: socket.socket, send_due: Callable[[], None], tick: Callable[[], None]) -> None:
        self._send_due, self._tick = send_due, tick
        self._calls: deque[Callable[[], None]] = deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._wake, select.POLLIN)
        self._poll.register(readable, select.POLLIN)
        self._running = True

    def start(self, crashed: Callable[[BaseException], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=(crashed,), name="responses", daemon=True)
        self._thread.start()

    def post(self, call: Callable[[], None]) -> None:
        """From any thread."""
        self._calls.append(call)
        os.eventfd_write(self._wake, 1)

    def stop(self) -> None:
        """Returns once the calls that were posted before it have run."""
        self.post(lambda: setattr(self, "_running", False))
        self._thread.join()

    def _run(self, crashed: Callable[[BaseException], None]) -> None:
        next_tick = 0.0
        try:
            while self._running:
                if self._calls:
                    self._calls.popleft()()
                elif (self._wake, select.POLLIN) in self._poll.poll(_TICK_SECONDS * 1000):
                    os.eventfd_read(self._wake)
                    continue
                self._send_due()
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_SECONDS
                    self._tick()
        except BaseException as error:
            crashed(error)
