"""Trying the library before the first client does."""

import logging
from dataclasses import replace

from triton_tally.engines.trtllm.request import Shared, TrtllmRequest
from triton_tally.protocol.engine import EngineRequest, Guide, Sampling, Update
from triton_tally.protocol.errors import TallyError

_log = logging.getLogger(__name__)


async def startup_check(shared: Shared) -> None:
    """Raise if it cannot generate. Otherwise note what does not work here, so that it is refused by name."""
    runtime = shared.runtime
    if cause := await _failure(shared, Sampling(), tally_samples=False):
        raise TallyError(f"TensorRT-LLM started, but cannot generate: {cause}")
    # So hot that the library's own pick, or one made for another position, is all but sure to differ.
    if not runtime.no_sampler and (cause := await _failure(shared, Sampling(temperature=100.0))):
        runtime.no_sampler = f"Tally's sampler does not work in its workers ({cause})"
    if runtime.no_sampler:
        _log.warning("Options that need Tally's sampler will be refused, because %s", runtime.no_sampler)
        return
    # This also builds the guides' table of tokens, which takes the workers a second or so.
    patient = replace(shared, max_guide_seconds=60)
    runtime.no_guides = await _failure(patient, Sampling(guide=Guide("regex", "[0-9a-z]+")))
    if runtime.no_guides:
        _log.warning("Guides will be refused: %s", runtime.no_guides)


async def _failure(shared: Shared, sampling: Sampling, tally_samples: bool = True) -> str | None:
    length = min(3, shared.runtime.directory.manifest.context_length - 1)
    request = EngineRequest([shared.runtime.end_id], length, sampling=sampling)
    updates: list[Update] = []
    await TrtllmRequest(0, request, tally_samples, shared, updates.append).finished()
    return next((str(update.error) for update in updates if update.error), None)
