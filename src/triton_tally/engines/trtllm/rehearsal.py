"""Trying the library before the first client does."""

import logging
from dataclasses import replace

from triton_tally.engines.base import EngineRequest, Guide, Sampling, Update
from triton_tally.engines.trtllm.generation import Generation, Shared
from triton_tally.errors import TallyError

_log = logging.getLogger(__name__)


async def rehearse(shared: Shared) -> None:
    """Raise if it cannot generate. Otherwise note what does not work here, so that it is refused by name."""
    runtime = shared.runtime
    if cause := await _failure(shared, Sampling(), steered=False):
        raise TallyError(f"TensorRT-LLM started, but cannot generate: {cause}")
    # So hot that the library's own pick, or one made for another position, is all but sure to differ.
    if not runtime.no_steering and (cause := await _failure(shared, Sampling(temperature=100.0))):
        runtime.no_steering = f"Tally's sampler does not work in its workers ({cause})"
    if runtime.no_steering:
        _log.warning("Options that need Tally's sampler will be refused, because %s", runtime.no_steering)
        return
    # This also builds the guides' table of tokens, which takes the workers a second or so.
    patient = replace(shared, max_guide_seconds=60)
    runtime.no_guides = await _failure(patient, Sampling(guide=Guide("regex", "[0-9a-z]+")))
    if runtime.no_guides:
        _log.warning("Guides will be refused: %s", runtime.no_guides)


async def _failure(shared: Shared, sampling: Sampling, steered: bool = True) -> str | None:
    length = min(3, shared.runtime.directory.manifest.context_length - 1)
    request = EngineRequest([shared.runtime.end_id], length, sampling=sampling)
    updates: list[Update] = []
    await Generation(0, request, steered, shared, updates.append).finished()
    return next((str(update.error) for update in updates if update.error), None)
