"""Builds every output of the ensemble: as a row of a channel, and from that as tensors. Nothing is kept."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import json, structs

from triton_tally.protocol.calls import Call
from triton_tally.protocol.channel import Row, Rows
from triton_tally.protocol.engine import LOG_PROB_FLOOR, Scores
from triton_tally.protocol.errors import as_request_error
from triton_tally.protocol.messages import CHUNKS, Chunk, Effort, Frame, OutputOptions, Tokens
from triton_tally.protocol.tensors import DTYPES, OUTPUTS
from triton_tally.replies.families import TABLE, Families
from triton_tally.text.offsets import text_offsets
from triton_tally.text.vocabulary import Vocabulary

Outputs = dict[str, np.ndarray]

_KINDS = ("ids", "tokens", "token_bytes", "token_byte_lens", "text_offsets")
_NAMES = {
    prefix: [f"{prefix}_{kind}" for kind in _KINDS] for prefix in ("output", "prompt", "top", "prompt_top", "selected")
}


class Postprocessor:
    def __init__(self, vocabulary: Vocabulary, families: Families = TABLE) -> None:
        self._vocabulary, self._markers = vocabulary, families.shown_markers
        # Most labels are the token's own bytes. One object for both saves a cache miss for each token.
        labels = ((vocabulary.label(token).encode(), piece) for token, piece in enumerate(vocabulary.plain))
        self._label = [piece if label == piece else label for label, piece in labels].__getitem__

    def outputs(self, chunk: Chunk) -> Outputs:
        """The tensors by their names on the ensemble, in their wire shapes."""
        return {name: _tensor(name, value, chunk.options) for name, value in self.row(chunk).items()}

    def rows(self, frame: Frame) -> tuple[Rows, list[int]]:
        """With the numbers of the requests whose rows failed here."""
        rows, failed = [], []
        for number, packed in frame.rows:
            try:
                chunk = CHUNKS.unpack(packed)
                rows.append((number, {"error": chunk.error} if chunk.error else self.row(chunk)))
            except Exception as error:
                rows.append((number, {"error": as_request_error(error).tagged()}))
                failed.append(number)
        return Rows(rows, frame.wants_receipt, frame.error), failed

    def row(self, chunk: Chunk) -> Row:
        options = chunk.options
        row: Row = {
            "text_output": chunk.text,
            "input_token_len": chunk.input_len,
            "output_token_len": chunk.output_len,
            "cached_token_len": chunk.cached_len,
        }
        if options.num_input_tokens:
            row["num_input_tokens"] = chunk.input_len
        if options.num_output_tokens:
            row["num_output_tokens"] = chunk.new_len
        if chunk.image_len:
            row["image_token_len"] = chunk.image_len
        if chunk.reasoning_len:
            row["reasoning_token_len"] = chunk.reasoning_len
        if options.separate_reasoning:
            row["reasoning_output"] = chunk.reasoning
        if options.tools and chunk.new_len and chunk.new_len == chunk.output_len:
            row["reply_format"] = options.reply_format
        if chunk.batch_index is not None:
            row["batch_index"] = chunk.batch_index
        if chunk.sequence_index is not None:
            row["sequence_index"] = chunk.sequence_index
        if chunk.is_accepted:
            row["is_accepted"] = True
        if chunk.is_part:
            row["is_part"] = True
        if options.separate_tool_calls:
            row |= _calls(chunk.calls or [], options)
        if chunk.finish_reason:
            row |= _ending(chunk, chunk.finish_reason)
        self._add_generated(row, chunk)
        self._add_prompt(row, chunk)
        return row

    def _add_generated(self, row: Row, chunk: Chunk) -> None:
        if chunk.tokens:
            options, scores = chunk.options, chunk.tokens.scores
            self._add_tokens(row, "output", chunk.tokens, options)
            self._add_top(row, "top", scores, options)
            row["output_log_probs"], row["cum_log_probs"] = _log_probs(scores.log_probs), chunk.cum_log_prob
            if options.sampled_log_probs:
                row["sampled_log_probs"] = _log_probs(scores.sampled_log_probs)
            if options.selected_ids:
                row["selected_log_probs"] = _log_probs(scores.selected_log_probs)
                self._add_spellings(row, "selected", options.selected_ids, options)
        elif chunk.ids is not None:
            row["output_ids"] = chunk.ids

    def _add_prompt(self, row: Row, chunk: Chunk) -> None:
        if chunk.prompt:
            options, scores = chunk.options, chunk.prompt.scores
            self._add_tokens(row, "prompt", chunk.prompt, options)
            self._add_top(row, "prompt_top", scores, options)
            row["prompt_log_probs"] = _log_probs(scores.log_probs)
            if options.selected_ids:
                row["prompt_selected_log_probs"] = _log_probs(scores.selected_log_probs)
                self._add_spellings(row, "selected", options.selected_ids, options)
            if options.prompt_ranks:
                row["prompt_ranks"] = scores.ranks
        if chunk.prompt_ids is not None:
            row["prompt_ids"] = np.frombuffer(chunk.prompt_ids, np.int32)
        if chunk.token_strs is not None:
            row["distinct_ids"] = list(chunk.token_strs)
            row["distinct_token_strs"] = [text.encode() for text in chunk.token_strs.values()]

    def _add_tokens(self, row: Row, prefix: str, tokens: Tokens, options: OutputOptions) -> None:
        pieces = self._vocabulary.pieces(tokens.ids, markers=self._markers(options), first=tokens.first)
        data, lengths, labels = b"".join(pieces), list(map(len, pieces)), list(map(self._label, tokens.ids))
        if tokens.first and self._vocabulary.drops_first_space and data:
            opening = next(position for position, length in enumerate(lengths) if length)
            labels[opening] = pieces[opening].decode(errors="backslashreplace").encode()
        offsets = text_offsets(data, lengths, tokens.offset, tokens.carry)
        row.update(zip(_NAMES[prefix], (tokens.ids, labels, data, lengths, offsets), strict=True))

    def _add_top(self, row: Row, prefix: str, scores: Scores, options: OutputOptions) -> None:
        if options.top_log_probs:
            row[f"{prefix}_log_probs"] = _log_probs(scores.top_log_probs)
            self._add_spellings(row, prefix, scores.top_ids, options)

    def _add_spellings(self, row: Row, prefix: str, ids: Sequence[int], options: OutputOptions) -> None:
        """Of tokens that have no place in the text, and so no offsets."""
        pieces = self._vocabulary.pieces(ids, markers=self._markers(options))
        values = ids, list(map(self._label, ids)), b"".join(pieces), list(map(len, pieces))
        row.update(zip(_NAMES[prefix], values, strict=False))


def _calls(calls: list[Call], options: OutputOptions) -> Row:
    written = json.encode([call.as_json(is_delta=options.deltas) for call in calls]).decode()
    return {"tool_calls_output": written} | ({"tool_call_offsets": [call.offset for call in calls]} if calls else {})


def _ending(chunk: Chunk, reason: str) -> Row:
    """What only a last response has."""
    row: Row = dict.fromkeys(
        ("finish_reason", "stop_reason"), "tool_calls" if reason == "stop" and chunk.called else reason
    )
    if chunk.matched_stop:
        row["matched_stop"] = chunk.matched_stop
    if chunk.matched_stop_id is not None:
        row["matched_stop_id"] = chunk.matched_stop_id
    for name, seconds in structs.asdict(chunk.times).items() if chunk.times else ():
        if seconds is not None:
            row[f"{name}_time_ns"] = round(seconds * 1e9)
    if chunk.effort:
        row |= _effort(chunk.effort)
    if chunk.cost:
        row["cost"] = chunk.cost
    return row


def _effort(effort: Effort) -> Row:
    row: Row = dict.fromkeys(("kv_cache_alloc_total_blocks", "kv_cache_alloc_new_blocks"), effort.new_blocks)
    row["kv_cache_reused_blocks"] = effort.reused_blocks
    if effort.drafts:
        drafted, accepted = effort.drafts
        row["total_draft_tokens"], row["total_accepted_draft_tokens"] = drafted, accepted
        row["acceptance_rate"] = accepted / max(drafted, 1)
    return row


def error_outputs(message: str) -> Outputs:
    """A failure in the form that `late_errors_as_text` asks for."""
    row = {"text_output": message, "finish_reason": "error"}
    return {name: _tensor(name, value, OutputOptions()) for name, value in row.items()}


def _tensor(name: str, value: Any, options: OutputOptions) -> np.ndarray:
    declared = OUTPUTS[name]
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)[None]
    if isinstance(value, str):
        return np.array([value.encode()] if name == "text_output" else [[value.encode()]], object)
    tensor: np.ndarray = np.array([value] if declared.is_list else [[value]], DTYPES[declared.dtype])
    if len(declared.shape) == 1:
        return tensor
    if declared.shape[0] == 1:
        return tensor[None]
    return tensor.reshape(1, -1, len(options.selected_ids) if "selected" in name else options.top_log_probs)


def _log_probs(values: list[float]) -> list[float]:
    """Rounded as their FP32 tensor has them."""
    if values and min(values) < LOG_PROB_FLOOR:
        values = [max(value, LOG_PROB_FLOOR) for value in values]
    return array("f", values).tolist()
