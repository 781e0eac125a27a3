"""What a request wants to know of its tokens: the inputs that ask for it, the outputs, and their JSON."""

from dataclasses import dataclass

import numpy as np

from triton_tally.gateway.core.logprobs import as_column, entries_of, values_of
from triton_tally.gateway.core.plan import Columns, Inputs
from triton_tally.gateway.openai.logprobs import completion_columns, prompt_logprobs
from triton_tally.gateway.openai.schema import GenerationRequest
from triton_tally.gateway.upstream.client import Response
from triton_tally.protocol.errors import InvalidRequest

_BYTES = ("token_bytes", "token_byte_lens")


@dataclass(frozen=True)
class TokenFields:
    request: GenerationRequest
    top: int | None  # alternatives in `logprobs`, or None if the answer has no `logprobs`
    is_chat: bool
    echo: bool = False

    def __post_init__(self) -> None:
        for name in ("logprob_token_ids", "return_token_details"):
            if getattr(self.request, name) and self.top is None:
                raise InvalidRequest(f"{name} needs logprobs to be {'true' if self.is_chat else 'given'}", name)

    @property
    def inputs(self) -> Inputs:
        request = self.request
        # The ensemble has one number of alternatives for the prompt and the answer, so each is cut from the larger.
        tops = (request.prompt_logprobs, self.top if self._scores_echo or not request.logprob_token_ids else None)
        return {
            "return_log_probs": self.top is not None or None,
            "return_prompt_log_probs": self._scores_echo or None,
            "return_prompt_ranks": request.prompt_logprobs is not None or None,
            "num_top_log_probs": max(top or 0 for top in tops) or None,
            "log_prob_token_ids": list(dict.fromkeys(request.logprob_token_ids or ())) or None,
            "return_token_ids": request.return_token_ids or None,
        }

    @property
    def has_columns(self) -> bool:
        return self.top is not None or self.request.return_token_ids or self.request.prompt_logprobs is not None

    @property
    def outputs(self) -> tuple[str, ...]:
        request = self.request
        names = ["matched_stop", "matched_stop_id"] if request.stop or request.stop_token_ids else []
        names += ["output_ids", "prompt_ids"] if request.return_token_ids else []
        if self.top is not None:
            parts = ["output", "selected" if request.logprob_token_ids else "top"]
            parts += ["prompt", "prompt_top"] if self._scores_echo else []
            names += [f"{part}_{kind}" for part in parts for kind in self._kinds]
            names += [] if self._has_entries else ["output_text_offsets", "prompt_text_offsets"]
        if request.prompt_logprobs is not None:
            names += [f"{part}_{kind}" for part in ("prompt", "prompt_top") for kind in ("ids", "tokens", "log_probs")]
            names.append("prompt_ranks")
        return tuple(dict.fromkeys(names))

    def columns_of(self, response: Response) -> Columns:
        """The columns of `logprobs`, and beside them `token_ids`, `prompt_token_ids` and `prompt_logprobs`."""
        request = self.request
        if request.return_tokens_as_token_ids:
            response = _labelled_by_id(response)
        columns = {} if self.top is None else self._logprobs(response, self.top)
        if request.return_token_ids:
            columns["token_ids"] = as_column(values_of(response, "output_ids"))
        # A chat reports its prompt once, and not for each choice.
        if "prompt_ids" in response and not (self.is_chat and any(values_of(response, "sequence_index"))):
            if request.return_token_ids:
                columns["prompt_token_ids"] = as_column(values_of(response, "prompt_ids"))
            if request.prompt_logprobs is not None:
                columns["prompt_logprobs"] = prompt_logprobs(_narrowed(response, "prompt_top", request.prompt_logprobs))
        return columns

    @property
    def _scores_echo(self) -> bool:
        return self.echo and self.top is not None

    @property
    def _has_entries(self) -> bool:
        """Whether `logprobs` has chat's form, with an object for each token."""
        return self.is_chat or self.request.return_token_details

    @property
    def _kinds(self) -> list[str]:
        """The tensors that `logprobs` needs of each token. Every one that a response has slows a stream."""
        needs_ids = not self.is_chat or self.request.return_token_details or self.request.return_tokens_as_token_ids
        return ["tokens", "log_probs", *(["ids"] if needs_ids else []), *(_BYTES if self._has_entries else ())]

    def _logprobs(self, response: Response, top: int) -> Columns:
        response = _narrowed(_narrowed(response, "top", top), "prompt_top", top)
        if self.request.logprob_token_ids:
            response = _with_selected_as_top(response)
        echoes = self.echo and "prompt_ids" in response
        if not self._has_entries:
            return completion_columns(response, echo=echoes)
        details = self.request.return_token_details
        prompt = entries_of(response, "prompt", "prompt_top", with_ids=details) if echoes else []
        return {"content": prompt + entries_of(response, with_ids=details)}


def _labelled_by_id(response: Response) -> Response:
    labelled = dict(response)
    for part in ("output", "top", "selected", "prompt", "prompt_top"):
        if f"{part}_tokens" in response:
            ids = response[f"{part}_ids"]
            labels = [b"token_id:%d" % token for token in ids.ravel().tolist()]
            labelled[f"{part}_tokens"] = np.array(labels, object).reshape(ids.shape)
    return labelled


def _narrowed(response: Response, part: str, top: int) -> Response:
    """With only the best `top` alternatives at each position."""
    if (log_probs := response.get(f"{part}_log_probs")) is None or log_probs.shape[-1] <= top:
        return response
    names = [f"{part}_{kind}" for kind in ("ids", "tokens", "log_probs", "token_byte_lens")]
    narrowed = response | {name: response[name][..., :top] for name in names if name in response}
    if (lengths := response.get(f"{part}_token_byte_lens")) is not None:
        is_kept = np.broadcast_to(np.arange(lengths.shape[-1]) < top, lengths.shape)
        narrowed[f"{part}_token_bytes"] = response[f"{part}_token_bytes"][:, is_kept.repeat(lengths.ravel())]
    return narrowed


def _with_selected_as_top(response: Response) -> Response:
    """The chosen ids take the place of the alternatives, at every position."""
    log_probs = response["selected_log_probs"]
    top = {"top_log_probs": log_probs}
    for kind in ("ids", "tokens", "token_byte_lens"):
        if (tensor := response.get(f"selected_{kind}")) is not None:
            top[f"top_{kind}"] = np.broadcast_to(tensor, log_probs.shape)
    if (data := response.get("selected_token_bytes")) is not None:
        top["top_token_bytes"] = np.tile(data, log_probs.shape[1])
    return response | top
