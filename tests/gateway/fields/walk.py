"""From a client package's type of request to each of its fields and kinds, with requests that differ only there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from typing_extensions import Required, get_type_hints, is_typeddict

ABSENT = object()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PLAIN = {str: ["tide", "ebb"], int: [3, 2], float: [0.5, 0.25], bool: [True, False], object: [SCHEMA, {}]}


@dataclass(frozen=True)
class Node:
    """A field, as `tools[custom].format`, or one kind of value for it, as `tools[custom].format[grammar]`."""

    path: str
    values: list[Any]  # the first, which is ABSENT if that is allowed, is what the others are compared with
    request: Callable[[Any], dict[str, Any]]  # the whole request, with the given value here
    children: Callable[[], Iterator["Node"]]
    is_holder: bool = False  # of other fields and kinds, or of a constant


@cache
def fields_of(kind):
    """Each one's type, and whether it is required."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: (hint, is_required(hint)) for name, hint in hints.items()}


def is_required(hint):
    return get_origin(hint) is Required or (get_origin(hint) is Annotated and is_required(get_args(hint)[0]))


def options(hint, depth=0):
    """A union's members, each with the number of lists around it. The classes of responses mirror those of requests."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, Annotated):
        return options(arguments[0], depth)
    if origin is Literal or is_typeddict(hint) or hint in PLAIN:
        return [(hint, depth)]
    if origin is dict:
        return [(object, depth)]
    is_list = isinstance(origin, type) and (origin in (list, Iterable, Sequence) or "Sequence" in origin.__name__)
    return [option for argument in arguments for option in options(argument, depth + is_list)]


def tag_of(kind):
    for name in ("type", "role"):
        (hint, _), *others = options(fields_of(kind).get(name, (str,))[0])
        if get_origin(hint) is Literal and not others and (name == "type" or len(get_args(hint)) == 1):
            return name, get_args(hint)[0]
    return None, ""


def listed(value, depth):
    return listed([value], depth - 1) if depth else value


class Walker:
    """`given(path)` is None, or the values to try in the place of made-up ones, or for a kind, members to add."""

    def __init__(self, given):
        self._given = given

    def fields(self, kind, path, request):
        least, tag = self.least(kind, path), tag_of(kind)[0]
        for name, (hint, required) in fields_of(kind).items():
            if name != tag:

                def with_value(value, name=name):
                    return request({key: each for key, each in (least | {name: value}).items() if each is not ABSENT})

                yield self._field(hint, f"{path}.{name}", required, with_value)

    def least(self, kind, path):
        """A value with the required fields."""
        tag, label = tag_of(kind)
        required = (name for name, (_, required) in fields_of(kind).items() if required)
        least = {name: self._values(f"{path}.{name}", options(fields_of(kind)[name][0])[:1])[0] for name in required}
        added = self._given(path)
        return least | ({tag: label} if tag else {}) | (added if isinstance(added, dict) else {})

    def _values(self, path, choices):
        if isinstance(given := self._given(path), list):
            return given
        values = []
        for option, depth in choices:
            made = [self.least(option, named(path, option))] if is_typeddict(option) else PLAIN.get(option)
            values += [listed(value, depth) for value in made or get_args(option)]
        return values

    def _field(self, hint, path, required, request):
        kinds = [(option, depth) for option, depth in options(hint) if is_typeddict(option)]
        values = self._values(path, [option for option in options(hint) if option not in kinds] or kinds[:1])

        def children():
            for kind, depth in kinds:
                place = named(path, kind)

                def with_kind(value, depth=depth):
                    return request(listed(value, depth) if value is not ABSENT else [] if depth else ABSENT)

                def members(kind=kind, place=place, with_kind=with_kind):
                    return self.fields(kind, place, with_kind)

                if place == path:
                    yield from members()
                else:
                    yield Node(place, [ABSENT, self.least(kind, place)], with_kind, members)

        is_holder = len(kinds) == len(options(hint)) or (required and len(values) == 1)
        return Node(path, values if required else [ABSENT, *values], request, children, is_holder)


def named(path, kind):
    return f"{path}[{label}]" if (label := tag_of(kind)[1]) else path
