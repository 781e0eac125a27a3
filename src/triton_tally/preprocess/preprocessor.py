"""The only place that applies the chat template, adds BOS, validates and fills in defaults."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from triton_tally.preprocess.chat import Chat, check_no_chat_inputs, read_chat
from triton_tally.preprocess.encoder import Encoder
from triton_tally.preprocess.inputs import Values, check_unbatched, one_of, read_inputs, within
from triton_tally.preprocess.lengths import CONTEXT, check_list_lengths, check_text_may_fit
from triton_tally.preprocess.parameters import check_parameters
from triton_tally.preprocess.reply import ReplyPlanner, read_tool_policy
from triton_tally.preprocess.sampling import (
    check_ids,
    check_suits_beams,
    read_ids,
    read_sampling,
    read_words,
    with_sampling_defaults,
)
from triton_tally.preprocess.template import ChatTemplate
from triton_tally.preprocess.tokenizing import detokenized, tokenized
from triton_tally.protocol.billing import Grant, read_billing
from triton_tally.protocol.engine import EngineRequest, Sampling
from triton_tally.protocol.errors import InvalidRequest, UnknownModel, refuse
from triton_tally.protocol.foreign_options import unsupported
from triton_tally.protocol.limits import check_count, check_prompt_chars, too_many_tokens
from triton_tally.protocol.messages import Chunk, Job, OutputOptions
from triton_tally.protocol.tensors import MAX_TOP_LOG_PROBS
from triton_tally.protocol.tools import ToolPolicy
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir

_SOURCES = ("text_input", "messages", "prompt_token_ids")


def only_tokenizes(arrays: Mapping[str, np.ndarray]) -> bool:
    return any(name in arrays and arrays[name].any() for name in ("tokenize_only", "detokenize_only"))


def _source(values: Values) -> str:
    """The input that holds the prompt."""
    given = [name for name in _SOURCES if name in values]
    if len(given) != 1:
        message = f"exactly one of {', '.join(_SOURCES)} must be given, got {' and '.join(given) or 'none'}"
        raise InvalidRequest(message, given[-1] if given else _SOURCES[0])
    return given[0]


def _is_bare(values: Values, source: str) -> bool:
    """Whether the tokenizer is to add nothing. A chat template writes its own BOS."""
    return not values.get("add_special_tokens", source == "text_input")


def _within_grant(request: EngineRequest, sequences: int, grant: Grant | None) -> EngineRequest:
    """With `max_tokens` lowered to what the gateway reserved of a budget, so that no request can spend more."""
    if grant is None or grant.tokens is None:
        return request
    room = (grant.tokens - len(request.prompt)) // sequences
    if room < min(request.max_tokens, max(request.min_tokens, 1)):
        raise refuse("gateway_grant", f"must cover the prompt's {len(request.prompt)} tokens and a reply", grant.tokens)
    return replace(request, max_tokens=min(request.max_tokens, room))


class Preprocessor:
    def __init__(self, directory: EngineDir, settings: Settings) -> None:
        self._manifest, self._settings = directory.manifest, settings
        self._adapters = tuple(settings.adapters)
        self._encoder = Encoder(directory)
        self._template = ChatTemplate(directory.manifest, settings.chat_template, settings.reply_format)
        self._vocabulary = directory.vocabulary()
        self._planner = ReplyPlanner(self._template, self._vocabulary, settings)

    def prepare(self, arrays: Mapping[str, np.ndarray], parameters: Mapping[str, object]) -> Job:
        """`arrays` are the ensemble's inputs by name, in their wire shapes."""
        if only_tokenizes(arrays):
            check_parameters(parameters)
            return Job(EngineRequest([0], 0), answer=self._answer_without_engine(arrays))
        check_list_lengths(arrays, self._manifest, self._settings)
        values = read_inputs(arrays)
        if values.get("probe"):
            return Job(EngineRequest([0], 0), probe=True)
        if "cancel_group" in values:
            return Job(EngineRequest([0], 0), group=self._name(values, "cancel_group"), cancel=True)
        check_parameters(parameters)
        if values.get("return_token_strs"):
            raise refuse("return_token_strs", "goes with tokenize_only", True)
        return self._generation(values)

    def _answer_without_engine(self, arrays: Mapping[str, np.ndarray]) -> Chunk:
        """For `tokenize_only` and `detokenize_only`. The options of a generation have no bearing on these."""
        others = {name: array for name, array in arrays.items() if name != "prompt_token_ids"}
        check_list_lengths(others, self._manifest, self._settings)
        values = read_inputs(others)
        if (given := arrays.get("prompt_token_ids")) is not None:
            check_unbatched("prompt_token_ids", given)
            values["prompt_token_ids"] = given[0]
        source = _source(values)
        self._adapter(values)
        if values.get("detokenize_only") and (source != "prompt_token_ids" or values.get("tokenize_only")):
            beside = "tokenize_only" if values.get("tokenize_only") else source
            raise InvalidRequest(f"detokenize_only goes with prompt_token_ids alone, got {beside}", "detokenize_only")
        text = self._text(values, source, self._chat(values)[0] if source == "messages" else None)
        ids = values[source] if text is None else self._encoder.encode_long(text, bare=_is_bare(values, source))
        check_ids(source, ids, self._manifest.vocab_size)
        if values.get("detokenize_only"):
            return detokenized(ids, self._vocabulary, self._settings.max_prompt_chars)
        return tokenized(ids, self._encoder, with_token_strs=values.get("return_token_strs", False))

    def _generation(self, values: Values) -> Job:
        limit = self._settings.max_stop_words, "max_stop_words"
        stops = [s for name in ("stop_words", "stop") for s in read_words(values, name, *limit, self._settings)]
        source = _source(values)
        chat, policy = self._chat(values) if source == "messages" else (None, None)
        request = self._request(values, self._prompt(values, source, chat))
        reasoning, guide = self._planner.plan(values, request.prompt, chat, policy, request.sampling.guide)
        if guide:
            request = replace(request, sampling=replace(request.sampling, guide=guide))
        options = OutputOptions(
            tools=bool(chat and chat.tools),
            top_log_probs=request.top_log_probs,
            num_input_tokens=values.get("return_num_input_tokens", False),
            num_output_tokens=values.get("return_num_output_tokens", False),
            separate_reasoning=values.get("separate_reasoning", False),
            reply_format=self._template.family.name,
            late_errors_as_text=values.get("late_errors_as_text", False),
            selected_ids=request.log_prob_token_ids,
            prompt_ranks=request.prompt_ranks,
        )
        stream = values.get("stream", False) and request.beam_width == 1
        sequences = within(values, "num_return_sequences", 1) or 1
        if sequences > 1 and not stream:
            raise unsupported("num_return_sequences", 1, sequences, "more need stream, and a beam_width of 1")
        billing = read_billing(values)
        return Job(
            _within_grant(request, sequences, billing.grant),
            tuple(stops),
            stop_ids=frozenset(values.get("stop_token_ids", ())),
            keeps_stop=values.get("include_stop_str_in_output", False),
            token_ids=values.get("return_token_ids", False),
            stream=stream,
            echo=not values.get("exclude_input_in_output", True),
            options=options,
            reasoning=reasoning,
            sequences=sequences,
            group=self._name(values, "request_group"),
            billing=billing,
            notify_admission=values.get("notify_admission", False),
        )

    def _name(self, values: Values, name: str) -> str:
        text = values.get(name, "")
        check_count(name, len(text), "characters", self._settings.max_word_chars, "max_word_chars")
        return text

    def _adapter(self, values: Values) -> str:
        if (name := values.get("lora_name", "")) and name not in self._adapters:
            rule = (
                f"must be one of {', '.join(self._adapters)}"
                if self._adapters
                else "needs a server started with --lora"
            )
            raise UnknownModel(str(refuse("lora_name", rule, name)), "lora_name")
        return name

    def _chat(self, values: Values) -> tuple[Chat, ToolPolicy | None]:
        for name in ("messages", "tools", "tool_choice", "chat_template_kwargs"):
            check_prompt_chars(name, len(values.get(name, "")), self._settings.max_prompt_chars)
        chat = read_chat(values, self._settings)
        if not values.get("tool_choice"):
            return chat, None
        policy = read_tool_policy(values, chat, self._settings)
        return chat if policy else replace(chat, tools=[]), policy

    def _text(self, values: Values, source: str, chat: Chat | None) -> str | None:
        """The text to tokenize, or None if the prompt came as ids."""
        if chat:
            messages, tools, variables = self._encoder.as_text([chat.messages, chat.tools, chat.variables])
            text = self._template.render(Chat(messages, tools, variables, chat.continues))
        else:
            check_no_chat_inputs(values, source)
            if source == "prompt_token_ids":
                if values.get("add_special_tokens"):
                    raise refuse(
                        "add_special_tokens", "must be false for a prompt of ids, which is used as it is", True
                    )
                return None
            text = values[source]
        check_prompt_chars(source, len(text), self._settings.max_prompt_chars)
        return text

    def _prompt(self, values: Values, source: str, chat: Chat | None) -> list[int]:
        context = self._manifest.context_length
        if (text := self._text(values, source, chat)) is None:
            ids = values[source]
        else:
            check_text_may_fit(source, text, self._encoder.encode_bare, context)
            ids = self._encoder.encode_bare(text) if _is_bare(values, source) else self._encoder.encode(text)
        if len(ids) > context:
            raise too_many_tokens(source, len(ids), context, CONTEXT)
        if not ids:
            raise refuse(source, f"must have from 1 to {context} tokens ({CONTEXT})", 0)
        check_ids(source, ids, self._manifest.vocab_size)
        return ids

    def _end_ids(self, values: Values) -> tuple[int, ...]:
        vocab_size = self._manifest.vocab_size
        end_id = within(values, "end_id", 0, vocab_size - 1)
        end_ids = () if values.get("ignore_eos") else self._manifest.end_ids if end_id is None else (end_id,)
        return tuple(dict.fromkeys(end_ids + read_ids(values, "stop_token_ids", vocab_size)))

    def _request(self, values: Values, prompt: list[int]) -> EngineRequest:
        manifest = self._manifest
        room = manifest.context_length - len(prompt)
        asked = [within(values, name, 0) for name in ("max_completion_tokens", "max_tokens")]
        max_tokens = min(next((limit for limit in asked if limit is not None), room), room)
        selected = read_ids(values, "log_prob_token_ids", manifest.vocab_size)
        ranks = values.get("return_prompt_ranks", False)
        top = within(values, "num_top_log_probs", 0, MAX_TOP_LOG_PROBS) or 0
        if self._settings.generation_defaults:
            values = with_sampling_defaults(values, manifest.sampling_defaults)
        if (temperature := within(values, "default_temperature", 0)) is not None:
            values = {"temperature": temperature} | values
        sampling = read_sampling(values, self._encoder, manifest.vocab_size, self._settings)
        width = within(values, "beam_width", 1, self._settings.max_beam_width) or 1
        if width > 1:
            check_suits_beams(sampling, values, width)
        return EngineRequest(
            prompt,
            max_tokens,
            end_ids=self._end_ids(values),
            min_tokens=within(values, one_of(values, "min_tokens", "min_length"), 0, max_tokens) or 0,
            sampling=sampling if width == 1 else Sampling(),
            log_probs=values.get("return_log_probs", False) or top > 0 or bool(selected),
            log_prob_token_ids=selected,
            prompt_log_probs=values.get("return_prompt_log_probs", False) or ranks,
            prompt_ranks=ranks,
            top_log_probs=top,
            beam_width=width if max_tokens else 1,
            adapter=self._adapter(values),
            cache_salt=self._name(values, "cache_salt"),
            length_penalty=values.get("length_penalty", 1.0) if width > 1 else 1.0,
        )
