"""Whether a job may start."""

from collections.abc import Iterable
from itertools import chain

import msgspec

from triton_tally.engines.base import Capabilities
from triton_tally.generate.adapters import ServedAdapters
from triton_tally.protocol.billing import check_billing
from triton_tally.protocol.description import ServerDescription
from triton_tally.protocol.engine import EngineRequest
from triton_tally.protocol.errors import InvalidRequest, Overloaded, refuse
from triton_tally.protocol.limits import check_capacity, check_room
from triton_tally.protocol.messages import Generate
from triton_tally.protocol.model_names import ModelNames
from triton_tally.protocol.tensors import MAX_LOG_PROB_TOKEN_IDS
from triton_tally.runtime import shared_memory
from triton_tally.runtime.tasks import HELD_PER_FREE_PLACE
from triton_tally.settings import Settings
from triton_tally.store.directory import Manifest
from triton_tally.usage.prices import stored_prices
from triton_tally.usage.recorder import Recorder

_BODIES_OF_IMAGES = 32


class Admission:
    def __init__(
        self,
        names: ModelNames,
        manifest: Manifest,
        settings: Settings,
        engine: Capabilities,
        recorder: Recorder,
        adapters: ServedAdapters,
    ) -> None:
        self._adapters = adapters
        self._names, self._recorder = names, recorder
        self._manifest, self._settings, self._batch_size = manifest, settings, engine.batch_size
        self._capacity, self._widest_beam = engine.batch_size + settings.max_queue_size, engine.max_beam_width

    def check(self, job: Generate, open_sequences: int, of_its_account: int, sequences: int) -> None:
        """All `sequences` are admitted or none: the job's own, and those of the prompts that came with it.

        `of_its_account` is 0 on a server without accounts.
        """
        check_capacity("num_return_sequences", sequences, self._capacity)
        check_room(open_sequences + sequences, self._batch_size, self._settings.max_queue_size)
        if of_its_account:
            self._check_share(open_sequences + sequences, of_its_account + sequences)
        self._check_fits(job)
        self._adapters.check(job.request.adapter)
        if self._widest_beam and (width := job.request.beam_width) > self._widest_beam:
            raise refuse("beam_width", f"must be at most the {self._widest_beam} that the engine was built for", width)
        check_billing(job.billing)

    def describe(self, open_sequences: int) -> str:
        """The answer to a probe."""
        manifest = self._manifest
        description = ServerDescription(
            model=manifest.model,
            engine=manifest.engine,
            precision=manifest.precision,
            context_length=manifest.context_length,
            open_requests=open_sequences,
            capacity=self._capacity,
            free_shared_memory=shared_memory.free_bytes(),
            name=self._settings.served_model_name,
            ensemble=self._names.ensemble,
            adapters=self._adapters.names,
            lora_dir=self._adapters.lora_dir,
            max_loras=self._settings.max_loras,
            usage_database=self._recorder.database_id,
            has_keys=self._recorder.has_keys,
            quantization_error=manifest.quantization_error,
            commit=manifest.commit,
            has_chat_template=bool(self._settings.chat_template) or "default" in manifest.chat_templates,
            sees_images=manifest.vision is not None,
            prices=stored_prices(self._settings.prices),
        )
        return msgspec.json.encode(description).decode()

    def check_images(self, job: Generate, open_jobs: Iterable[Generate]) -> None:
        """A request holds its files until it ends, so a full queue of them could take all the memory."""
        sizes = [(each.billing.account, len(i.file)) for each in (job, *open_jobs) for i in each.request.images]
        room = _BODIES_OF_IMAGES * self._settings.max_body_bytes - sum(size for _, size in sizes)
        own = sum(size for account, size in sizes if account and account == job.billing.account)
        if room < 0 or own > HELD_PER_FREE_PLACE * room:
            raise Overloaded(f"open requests hold {_BODIES_OF_IMAGES} x max_body_bytes of images: try again later")

    def _check_share(self, needed: int, share: int) -> None:
        """The fair queue's dynamic threshold, so that one account cannot fill the queue against the others."""
        if needed > self._batch_size and share > HELD_PER_FREE_PLACE * (self._capacity - needed):
            raise Overloaded(
                f"this account has its share of max_queue_size {self._settings.max_queue_size}: try again later"
            )

    def _check_fits(self, job: Generate) -> None:
        """Anyone can call `tensorrt_llm` without preprocessing, and an id out of range could crash an engine."""
        request, manifest = job.request, self._manifest
        sampling = request.sampling
        ids = [*request.prompt, *request.end_ids, *request.log_prob_token_ids]
        ids += chain(sampling.logit_bias, sampling.allowed_ids, *sampling.bad_words)
        if budget := job.reasoning_budget:
            ids += budget.closing + budget.reopening
        if not (
            0 < len(request.prompt) <= manifest.context_length - request.max_tokens
            and 0 <= min(ids) <= max(ids) < manifest.vocab_size
            and request.beam_width <= self._settings.max_beam_width
            and request.top_log_probs <= min(self._settings.max_logprobs, manifest.vocab_size)
            and request.wide_log_probs <= self._settings.max_open_logprobs
            and len(request.log_prob_token_ids) <= MAX_LOG_PROB_TOKEN_IDS
            and (not request.images or (manifest.vision and _images_fit(request, manifest.vision.placeholder_id)))
            and job.sequences > 0
            and all(job.stops)
            and not (request.resumes or request.reply)
        ):
            raise InvalidRequest("input_ids and JOB do not fit this model: call `ensemble` instead", "input_ids")


def _images_fit(request: EngineRequest, placeholder: int) -> bool:
    earliest = 0
    for image in request.images:
        if not (
            earliest <= image.start < image.end <= len(request.prompt)
            and request.prompt[image.start : image.end].count(placeholder) == image.tokens
            and (not image.grid or (min(image.grid) > 0 and image.grid[0] * image.grid[1] == image.end - image.start))
            and len(image.digest) == 32
        ):
            return False
        earliest = image.end
    return True
