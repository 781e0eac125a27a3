"""Calling a decoupled model from another model's threads."""

import threading
import time
from collections import deque
from typing import Any

# Triton 2.51 lets go of a finished call on a thread of its own. If nobody else holds the response by then, that
# thread frees its tensors, which corrupts the stub's heap. So each is held here until well after.
_HOLD_SECONDS = 5
_held: deque[tuple[float, Any, Any]] = deque()
_lock = threading.Lock()


def only_response(call: Any) -> Any:
    """Run a `pb.InferenceRequest` that gets one response."""
    responses = call.exec(decoupled=True)
    response, *_ = responses
    with _lock:
        now = time.monotonic()
        _held.append((now, responses, response))
        while _held[0][0] < now - _HOLD_SECONDS:
            _held.popleft()
    return response
