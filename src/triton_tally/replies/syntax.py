"""The terms in which a family is declared.

Each string is what the model writes, with placeholders in capitals: NAME for the tool, KEY for an argument,
CALLID for an id that the model makes up, and ISSTRING for `true` or `false`.
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property

NAME, KEY, CALL_ID, IS_STRING = "NAME", "KEY", "CALLID", "ISSTRING"


@dataclass(frozen=True)
class Tags:
    """Each argument stands between tags. A string has no quotes, so only the schema tells 2 from "2"."""

    opening: str
    closing: str
    padding: str = ""  # on both sides of the value


@dataclass(frozen=True)
class Literals:
    """Arguments are `key=value` with commas between them, and each value is a literal as in Python or JSON."""

    assignment: str
    separator: str
    quote: str = ""  # a token that stands around strings, in which nothing is then escaped


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening`, then `head`, arguments and `tail` for each with `separator` between, then `closing`."""

    head: str
    tail: str = ""
    arguments: Tags | Literals | None = None  # None: one JSON object
    opening: str = ""
    separator: str = ""
    closing: str = ""
    parallel: bool = True  # whether a reply can have several calls
    unmarked: bool = False  # nothing sets it apart from text, so it only counts at the start of the answer

    @cached_property
    def trigger(self) -> str:
        """The first tag, which announces a call."""
        return re.split(rf"(?<=[>\]])|\s|{NAME}", (self.opening + self.head).lstrip())[0]

    @property
    def is_object(self) -> bool:
        """Whether the name and the arguments are the members of one JSON object."""
        return '{"name"' in self.head

    @property
    def strings(self) -> list[str]:
        strings = [self.opening, self.head, self.tail, self.separator, self.closing]
        if isinstance(self.arguments, Tags):
            return [*strings, self.arguments.opening, self.arguments.closing]
        return [*strings, self.arguments.quote] if self.arguments else strings


@dataclass(frozen=True)
class Reasoning:
    """A block at the start of the reply."""

    opening: str
    closing: str
    # For a family whose reply is a row of messages, each with a header:
    next_message: str = ""
    answer_headers: tuple[str, ...] = ()  # a guide writes the first

    @cached_property
    def framing(self) -> tuple[str, ...]:
        """What is neither reasoning nor answer, wherever it stands."""
        return (self.closing, self.next_message, *self.answer_headers) if self.answer_headers else ()


@dataclass(frozen=True)
class Family:
    name: str
    calls: tuple[CallSyntax, ...]  # a prompt shows the first, and a guide allows each
    reasoning: Reasoning | None
    also_reads: tuple[CallSyntax, ...] = ()  # other syntaxes that its models sometimes write without a guide
    signature: str = ""  # text in a template's source that identifies the family, if the template renders no calls
    call_id: str = ""  # the form that the ids of past calls must have, in which CALLID is a serial number


@cache
def marker_pattern(*markers: str) -> re.Pattern[str]:
    """Finds a whole marker, as group 1, or else the start of one at the very end of the text."""
    starts = sorted({marker[:length] for marker in markers for length in range(1, len(marker))})
    whole, partial = ("|".join(map(re.escape, group)) or "(?!)" for group in (markers, starts))
    return re.compile(rf"({whole})|(?:{partial})\Z")


@cache
def byte_marker_pattern(*markers: str) -> re.Pattern[bytes]:
    """The same, in UTF-8. Latin-1 only serves to hold each byte as one character."""
    pattern = marker_pattern(*(marker.encode().decode("latin-1") for marker in markers)).pattern
    return re.compile(pattern.encode("latin-1"))
