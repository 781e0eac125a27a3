"""Which family a model belongs to, by how its template writes a call."""

import re

from triton_tally.preprocess.renderer import PROBE_NAME
from triton_tally.protocol.errors import TallyError
from triton_tally.text.families.syntax import CALL_ID, NAME, CallSyntax, Family
from triton_tally.text.families.table import FAMILIES, GENERIC


def family_of(reply_format: str, sample_call: str, source: str) -> Family:
    """`sample_call` is what the template renders of a call, and `source` is the template itself."""
    if reply_format != "auto":
        if reply_format not in FAMILIES:
            raise TallyError(f"reply_format must be one of auto, {', '.join(FAMILIES)}, got {reply_format!r}")
        return FAMILIES[reply_format]
    compact = "".join(sample_call.split())
    by_call = (family for family in FAMILIES.values() if any(_is_in(syntax, compact) for syntax in family.calls))
    by_signature = (family for family in FAMILIES.values() if family.signature and family.signature in source)
    return next(by_call, None) or next(by_signature, GENERIC)


def _is_in(syntax: CallSyntax, compact: str) -> bool:
    """Whether a rendered call, with its white space removed, is in this syntax."""
    head = re.escape("".join((syntax.opening + syntax.head).split()))
    # A list of the tools can look like a call, up to where the probe's argument comes.
    return bool(re.search(head.replace(CALL_ID, r"\w+").replace(NAME, PROBE_NAME) + r"[^{}]{0,40}?\{?.?key", compact))
