"""Triton turns a key that it does not know into a request parameter. Some of those are meant as options."""

from collections.abc import Mapping
from functools import partial

from triton_tally.protocol.errors import refuse
from triton_tally.protocol.foreign_options import FOREIGN_OPTIONS, check_undeclared
from triton_tally.protocol.tensors import INPUTS

_DECLARED = frozenset(INPUTS)


def check_parameters(parameters: Mapping[str, object]) -> None:
    for name, value in parameters.items():
        is_switched_off = value is False and name in FOREIGN_OPTIONS and False in FOREIGN_OPTIONS[name].neutral
        if name in INPUTS and not is_switched_off:
            raise refuse(name, "must be sent as an input tensor, not as a request parameter", value)
        check_undeclared(name, partial(parameters.get, name), _DECLARED)
