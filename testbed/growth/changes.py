"""A seeded generator of requests in which one or two parts are repeated, nested or lengthened."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import permutations
from operator import getitem
from typing import Any, Literal

from testbed.costly_requests import Json
from testbed.growth.requests import REQUESTS

Path = tuple[str | int, ...]

_FILLERS = ("a", " ", "word ", "🙂", "<s>", '\\"', "\x04")
_CHARS_PER_STEP = 50
_MOST_LEVELS = 25  # of up to two brackets each, which stays within `max_json_depth`
_NAMES = ("name", "id", "call_id", "tool_call_id", "tool_use_id", "$anchor")  # each copy gets its own
_MAPS = ("properties", "patternProperties", "$defs")  # each of their members is a part. Of other objects, the last is
_KINDS = ("type", "role")  # any other value is refused


@dataclass(frozen=True)
class Change:
    how: Literal["repeat", "nest", "lengthen", "lengthen the key"]
    path: Path
    filler: str = ""

    def __str__(self) -> str:
        return f"{self.how} {'/'.join(map(str, self.path))}" + (f" with {self.filler!r}" if self.filler else "")

    @property
    def outer_path(self) -> Path:
        """Of all that is copied. To nest a part, the nearest object around it takes its place, again and again."""
        if self.how != "nest":
            return self.path
        return self.path[:-2] if isinstance(self.path[-1], int) or self.path[-2] in _MAPS else self.path[:-1]

    def apply(self, body: Json, size: int) -> None:
        """What it adds comes after the part, and the part keeps its path."""
        parent, part = _at(body, self.path[:-1]), _at(body, self.path)
        key, text = self.path[-1], self.filler * (size * _CHARS_PER_STEP // len(self.filler or "a"))
        if self.how == "lengthen":
            parent[key] += text
        elif self.how == "lengthen the key":
            parent[f"{key}{text}"] = part
        elif self.how == "nest":
            written = json.dumps(_at(body, self.outer_path))
            for _ in range(min(size // 4, _MOST_LEVELS)):
                parent[key] = inner = json.loads(written)
                parent = _at(inner, self.path[len(self.outer_path) : -1])
        elif isinstance(key, int):
            parent[key + 1 : key + 1] = [_copy(part, f"{len(self.path)}-{number}") for number in range(size)]
        else:
            parent.update({f"{key}{number}": _copy(part, str(number)) for number in range(size)})


@dataclass(frozen=True)
class Case:
    request: str  # one of `REQUESTS`
    changes: tuple[Change, ...]

    def __str__(self) -> str:
        return f"{self.request}: {', '.join(map(str, self.changes))}"

    @property
    def path(self) -> str:
        return REQUESTS[self.request][0]

    @property
    def is_compound(self) -> bool:
        """Whether a part that is repeated holds the other change, so that the body grows by the square of the size."""
        pairs = permutations(self.changes, 2)
        return any(a.how in ("repeat", "nest") and b.path[: len(a.outer_path)] == a.outer_path for a, b in pairs)

    def body(self, size: int) -> Json:
        body = json.loads(json.dumps({"model": "ensemble"} | REQUESTS[self.request][1]))
        # Inner and later parts go first, so that no change moves the part of another.
        for change in sorted(self.changes, key=_order, reverse=True):
            change.apply(body, size)
        return body


def cases(seed: int, pairs: int) -> list[Case]:
    """Every change by itself, and so many pairs, in a random order. A pair finds a cost that is a product."""
    generator = random.Random(seed)
    singles = [
        Case(name, (change,)) for name, (_, body) in REQUESTS.items() for change in _changes(body, (), generator)
    ]
    repeats = [case for case in singles if case.changes[0].how == "repeat"]
    found = list(singles)
    for case in generator.choices(repeats, k=pairs):
        (first,) = case.changes
        others = [other.changes[0] for other in singles if other.request == case.request and other != case]
        # Parts that lie close together are the likeliest to meet in the code.
        nearness = [3 ** sum(a == b for a, b in zip(first.path, other.path[:3], strict=False)) for other in others]
        found.append(Case(case.request, (first, *generator.choices(others, nearness))))
    generator.shuffle(found)
    return found


def _changes(node: Any, path: Path, generator: random.Random) -> Iterator[Change]:
    if isinstance(node, str) and path[-1] not in _KINDS:
        yield Change("lengthen", path, generator.choice(_FILLERS))
    if isinstance(node, dict) and len(path) > 1:
        yield Change("nest", path)
    if isinstance(node, dict | list):
        keys: list[Any] = list(node) if isinstance(node, dict) else list(range(len(node)))
        for key in keys:
            if isinstance(node, list) or key == keys[-1] or (path and path[-1] in _MAPS):
                yield Change("repeat", (*path, key))
                if isinstance(node, dict):
                    yield Change("lengthen the key", (*path, key), generator.choice(_FILLERS))
            yield from _changes(node[key], (*path, key), generator)


def _at(node: Any, path: Path) -> Any:
    return reduce(getitem, path, node)


def _order(change: Change) -> tuple[list[str], bool]:
    return list(map(str, change.path)), change.how != "repeat"


def _copy(node: Any, suffix: str) -> Any:
    if isinstance(node, list):
        return [_copy(entry, suffix) for entry in node]
    if isinstance(node, dict):
        return {k: v + suffix if k in _NAMES and isinstance(v, str) else _copy(v, suffix) for k, v in node.items()}
    return node
