"""How far a sound server's logprobs may be off."""

from dataclasses import dataclass

from triton_tally.protocol.description import ServerDescription
from triton_tally.verify.numeric import default_tolerance

# The build measures its error on English. verify also asks about other scripts and unlikely tokens, whose errors are
# larger: docs/verify.md says by how much.
_MARGIN = 3
# The largest of a thousand errors can be small by chance. So one logprob may always be off by this many mean errors.
_LARGEST_IN_MEANS = 40


@dataclass(frozen=True)
class Tolerance:
    largest: float  # of any logprob against the reference
    between_requests: float  # of the server's logprobs for the same tokens against each other
    mean: float | None = None  # of all logprobs against the reference, where the build has measured one


def tolerance_for(server: ServerDescription, given: float | None) -> Tolerance:
    if given is None and (measured := server.quantization_error):
        # Only the weights are quantized, and every request gets the same ones. The arithmetic is float32.
        rounding = default_tolerance("float32")
        return Tolerance(
            largest=_rounded(max(_MARGIN * measured.largest, _LARGEST_IN_MEANS * measured.mean) + rounding),
            between_requests=rounding,
            mean=_rounded(_MARGIN * measured.mean + rounding),
        )
    largest = default_tolerance(server.precision) if given is None else given
    return Tolerance(largest, largest)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
