"""What several tests of operations share."""

from triton_tally.builder.build import build_engine
from triton_tally.engines.recipe import BuildOptions


def build_replay(model, target=None, **options):
    """In this process, which has imported transformers already. `tally` would take seconds to do that again."""
    is_shared = target is None  # in the tests' home, where another worker may be serving it
    return build_engine(str(model), "replay", BuildOptions(**options), print, target, keep_existing=is_shared)
