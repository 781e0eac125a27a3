"""Keeps the services running until a signal comes, then drains and stops them."""

import signal
import sys
import time
from collections.abc import Callable

from triton_tally.protocol.errors import TallyError
from triton_tally.server.services import Gateway, Service, Triton

_POLL_SECONDS = 0.2
_BACKOFF_SECONDS = (0, 1, 1, 2, 2, 4, 4)  # before each restart in a row; one more failure ends the run
_HEALTHY_SECONDS = 60  # a service that ran for this long starts the count again
_FLUSH_SECONDS = 3  # for the last responses to reach their readers


class Supervisor:
    def __init__(self, triton: Triton, gateway: Gateway | None, grace_seconds: float, close_seconds: float) -> None:
        """`close_seconds` is for Triton to unload its models. Left alone, it waits for every idle connection."""
        self._close_seconds = close_seconds
        self._triton, self._gateway, self._grace = triton, gateway, grace_seconds
        self._services: list[Service] = [triton, gateway] if gateway else [triton]
        self._signals = 0

    def run(self, announce: Callable[[], None]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._note_signal)
        try:
            if self._start():
                announce()
                self._watch()
                self._drain()
        finally:
            for service in self._services:
                service.stop()

    def _note_signal(self, *_: object) -> None:
        self._signals += 1

    def _start(self) -> bool:
        """A failure of the first start is final, since a second try would meet the same cause."""
        for service in self._services:
            service.start()
        while not all(service.is_ready() for service in self._services):
            for service in self._services:
                if trouble := service.trouble():
                    raise TallyError(trouble)
            if self._signals:
                return False
            time.sleep(_POLL_SECONDS / 4)
        return True

    def _watch(self) -> None:
        failures, healthy_since = 0, time.monotonic()
        restart_at: dict[Service, float] = {}
        starting: set[Service] = set()
        while not self._signals:
            time.sleep(_POLL_SECONDS)
            for service in self._services:
                now = time.monotonic()
                if service in restart_at:
                    if now >= restart_at[service]:
                        del restart_at[service]
                        service.start()
                elif trouble := service.trouble():
                    service.stop()  # which ends its open streams, none as a normal finish
                    failures = 0 if not starting and now - healthy_since > _HEALTHY_SECONDS else failures
                    restart_at[service] = now + _backoff(failures, trouble)
                    failures += 1
                    starting.add(service)
                elif service in starting and service.is_ready():
                    starting.remove(service)
                    healthy_since = time.monotonic()
                    _say(f"{service.name} is back")

    def _drain(self) -> None:
        """A second signal cuts the grace period short."""
        deadline = time.monotonic() + self._grace
        self._triton.begin_shutdown()
        if self._gateway:
            self._gateway.begin_shutdown()
        if open_requests := self._triton.open_requests():
            _say(f"waiting up to {self._grace:g} s for {open_requests} open requests")
        while self._is_busy() and time.monotonic() < deadline and self._signals < 2:
            time.sleep(_POLL_SECONDS / 4)
        if self._signals < 2:
            self._triton.stop(self._close_seconds + (_FLUSH_SECONDS if open_requests else 0))

    def _is_busy(self) -> bool:
        if self._triton.trouble():
            return False
        return self._triton.open_requests() != 0 or bool(self._gateway and not self._gateway.trouble())


def _backoff(failures: int, trouble: str) -> float:
    if failures == len(_BACKOFF_SECONDS):
        raise TallyError(f"Giving up after {failures + 1} failures in a row. The last: {trouble}")
    _say(f"{trouble}; restarting in {_BACKOFF_SECONDS[failures]} s")
    return _BACKOFF_SECONDS[failures]


def _say(text: str) -> None:
    print(f"tally: {text}", file=sys.stderr, flush=True)
