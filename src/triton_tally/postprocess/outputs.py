"""Builds every output of the ensemble. Nothing is kept between responses."""

from collections.abc import Sequence

import numpy as np
from msgspec import json, structs

from triton_tally.protocol.calls import Call
from triton_tally.protocol.engine import LOG_PROB_FLOOR, Scores
from triton_tally.protocol.messages import Chunk, OutputOptions, Tokens
from triton_tally.replies.table import shown_markers
from triton_tally.text.offsets import text_offsets
from triton_tally.text.vocabulary import Vocabulary

Outputs = dict[str, np.ndarray]

_FLOOR = np.float32(LOG_PROB_FLOOR)


class Postprocessor:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Most labels are the token's own bytes. One object for both saves a cache miss for each token.
        labels = ((vocabulary.label(token).encode(), piece) for token, piece in enumerate(vocabulary.plain))
        self._labels = np.array([piece if label == piece else label for label, piece in labels], object)

    def outputs(self, chunk: Chunk) -> Outputs:
        """The tensors by their names on the ensemble, in their wire shapes."""
        options = chunk.options
        outputs = {
            "text_output": np.array([chunk.text.encode()], object),
            "input_token_len": _integers([chunk.input_len]),
            "output_token_len": _integers([chunk.output_len]),
            "cached_token_len": _integers([chunk.cached_len]),
        }
        if options.num_input_tokens:
            outputs["num_input_tokens"] = outputs["input_token_len"]
        if options.num_output_tokens:
            outputs["num_output_tokens"] = _integers([chunk.new_len])
        if chunk.reasoning_len:
            outputs["reasoning_token_len"] = _integers([chunk.reasoning_len])
        if options.separate_reasoning:
            outputs["reasoning_output"] = _string(chunk.reasoning)
        if options.tools and chunk.new_len and chunk.new_len == chunk.output_len:
            outputs["reply_format"] = _string(options.reply_format)
        if chunk.sequence_index is not None:
            outputs["sequence_index"] = _integers([chunk.sequence_index])
        if options.separate_tool_calls:
            outputs |= _calls(chunk.calls or [], options)
        if chunk.finish_reason:
            outputs |= _ending(chunk, chunk.finish_reason)
        return outputs | self._generated(chunk) | self._prompt(chunk)

    def _generated(self, chunk: Chunk) -> Outputs:
        if not chunk.tokens:
            return {} if chunk.ids is None else {"output_ids": _integers(chunk.ids)}
        options, scores = chunk.options, chunk.tokens.scores
        outputs = self._tokens("output", chunk.tokens, options) | self._top("top", scores, options)
        outputs["output_log_probs"] = _log_probs(scores.log_probs)[None, None]
        outputs["cum_log_probs"] = np.array([[chunk.cum_log_prob]], np.float32)
        if selected := options.selected_ids:
            outputs["selected_log_probs"] = _log_probs(scores.selected_log_probs).reshape(1, -1, len(selected))
            outputs |= self._spellings("selected", selected, (1, len(selected)), options)
        return outputs

    def _prompt(self, chunk: Chunk) -> Outputs:
        outputs: Outputs = {}
        if chunk.prompt:
            options, scores = chunk.options, chunk.prompt.scores
            outputs = self._tokens("prompt", chunk.prompt, options) | self._top("prompt_top", scores, options)
            outputs["prompt_log_probs"] = _log_probs(scores.log_probs)[None]
            if options.prompt_ranks:
                outputs["prompt_ranks"] = _integers(scores.ranks)
        if chunk.prompt_ids is not None:
            outputs["prompt_ids"] = np.frombuffer(chunk.prompt_ids, np.int32)[None]
        if chunk.token_strs is not None:
            outputs["distinct_ids"] = _integers(list(chunk.token_strs))
            outputs["distinct_token_strs"] = np.array([[text.encode() for text in chunk.token_strs.values()]], object)
        return outputs

    def _tokens(self, prefix: str, tokens: Tokens, options: OutputOptions) -> Outputs:
        pieces = self._vocabulary.pieces(tokens.ids, markers=shown_markers(options), first=tokens.first)
        data, lengths, ids = b"".join(pieces), list(map(len, pieces)), _integers(tokens.ids)
        labels = self._labels[ids]
        if tokens.first and self._vocabulary.drops_first_space and data:
            opening = next(position for position, length in enumerate(lengths) if length)
            labels[0, opening] = pieces[opening].decode(errors="backslashreplace").encode()
        return {
            f"{prefix}_ids": ids,
            f"{prefix}_tokens": labels,
            f"{prefix}_token_bytes": np.frombuffer(data, np.uint8)[None],
            f"{prefix}_token_byte_lens": _integers(lengths),
            f"{prefix}_text_offsets": _integers(text_offsets(data, lengths, tokens.offset, tokens.carry)),
        }

    def _top(self, prefix: str, scores: Scores, options: OutputOptions) -> Outputs:
        if not options.top_log_probs:
            return {}
        shape = (1, len(scores.log_probs), options.top_log_probs)
        log_probs = {f"{prefix}_log_probs": _log_probs(scores.top_log_probs).reshape(shape)}
        return log_probs | self._spellings(prefix, scores.top_ids, shape, options)

    def _spellings(self, prefix: str, tokens: Sequence[int], shape: tuple[int, ...], options: OutputOptions) -> Outputs:
        """Of tokens that have no place in the text."""
        pieces = self._vocabulary.pieces(tokens, markers=shown_markers(options))
        ids = _integers(tokens).reshape(shape)
        return {
            f"{prefix}_ids": ids,
            f"{prefix}_tokens": self._labels[ids],
            f"{prefix}_token_bytes": np.frombuffer(b"".join(pieces), np.uint8)[None],
            f"{prefix}_token_byte_lens": _integers(list(map(len, pieces))).reshape(shape),
        }


def _calls(calls: list[Call], options: OutputOptions) -> Outputs:
    written = json.encode([call.as_json(is_delta=options.deltas) for call in calls])
    offsets = {"tool_call_offsets": _integers([call.offset for call in calls])} if calls else {}
    return {"tool_calls_output": np.array([[written]], object)} | offsets


def _ending(chunk: Chunk, reason: str) -> Outputs:
    """What only a last response has."""
    written = _string("tool_calls" if reason == "stop" and chunk.called else reason)
    outputs = {"finish_reason": written, "stop_reason": written}
    if chunk.matched_stop:
        outputs["matched_stop"] = _string(chunk.matched_stop)
    if chunk.matched_stop_id is not None:
        outputs["matched_stop_id"] = _integers([chunk.matched_stop_id])
    for name, seconds in structs.asdict(chunk.times).items() if chunk.times else ():
        if seconds is not None:
            outputs[f"{name}_time_ns"] = np.array([[round(seconds * 1e9)]], np.int64)
    if chunk.cost:
        outputs["cost"] = _string(chunk.cost)
    return outputs


def error_outputs(message: str) -> Outputs:
    """A failure in the form that `late_errors_as_text` asks for."""
    return {"text_output": np.array([message.encode()], object), "finish_reason": _string("error")}


def _string(text: str) -> np.ndarray:
    return np.array([[text.encode()]], object)


def _integers(values: Sequence[int]) -> np.ndarray:
    return np.array([values], np.int32)


def _log_probs(values: list[float]) -> np.ndarray:
    return np.maximum(np.array(values, np.float32), _FLOOR)
