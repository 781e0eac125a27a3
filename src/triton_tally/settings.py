"""Every setting and limit, declared once.

The setting `max_queue_size` is the flag `--max-queue-size` and the variable `TALLY_MAX_QUEUE_SIZE`. The
variables are how settings reach Triton's models, so they also work under plain `tritonserver`.
"""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triton_tally.protocol.errors import TallyError

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True} | dict.fromkeys(("0", "false", "no", "off"), False)


def _setting(default: Any, description: str, minimum: int = 1) -> Any:
    return dataclasses.field(default=default, metadata={"help": description, "minimum": minimum})


@dataclass(frozen=True)
class Settings:
    engine_dir: str = _setting("", "engine directory to serve; by default the one built last")
    chat_template: str = _setting("", "file with a Jinja chat template that replaces the model's")
    reply_format: str = _setting(
        "auto", "the model family's syntax for reasoning and tool calls; `plain` reads neither"
    )
    generation_defaults: bool = _setting(
        False, "take what a request leaves unset from the model's generation_config.json"
    )
    embedding_model: str = _setting("", "sentence-transformers model for `embeddings`: a hub id or a folder")
    trust_remote_code: bool = _setting(False, "run Python code that comes with a model")
    llm_options: str = _setting("", "trtllm: YAML file of further LLM API options")
    cache_mib: int = _setting(512, "openvino: size of the KV cache, raised to hold one full context")
    replay_step_ms: float = _setting(0.0, "replay: milliseconds per token", 0)
    pacing: bool = _setting(True, "merge the tokens that wait; without it each token is a response")

    max_batch_size: int = _setting(0, "requests that generate at once; 0 leaves it to the engine", 0)
    max_queue_size: int = _setting(1024, "requests that wait beyond the batch; more are refused", 0)
    deadline_seconds: float = _setting(3600.0, "time for one request, waiting included; 0 is no limit", 0)
    grace_seconds: float = _setting(30.0, "time that open requests get to finish at shutdown", 0)
    start_seconds: float = _setting(1800.0, "time for the server to load its models, once built; 0 is no limit", 0)
    hang_seconds: float = _setting(30.0, "time without a sign of life before a process is restarted; 0 is never", 0)
    engine_hang_seconds: float = _setting(
        300.0, "trtllm: time without an answer before the library counts as dead; 0 is never", 0
    )
    stall_seconds: float = _setting(
        60.0, "gateway: time that a client may leave its request unsent or its answer unread"
    )
    max_connections: int = _setting(4096, "gateway: open connections")

    max_body_bytes: int = _setting(32 << 20, "size of a request")
    max_prompt_chars: int = _setting(4_000_000, "characters in a prompt, checked before tokenizing")
    max_messages: int = _setting(4096, "entries in `messages`, and in `tools`")
    max_json_depth: int = _setting(64, "nesting of any JSON in a request")
    max_stop_words: int = _setting(256, "stop strings in a request")
    max_bad_words: int = _setting(1024, "bad words in a request")
    max_word_chars: int = _setting(256, "characters in one stop string, bad word or biased word")
    max_bias_entries: int = _setting(4096, "biased tokens in a request")
    max_beam_width: int = _setting(8, "`beam_width`")
    max_choices: int = _setting(128, "gateway: `n`")
    max_prompts: int = _setting(256, "gateway: prompts in a request, times `n`")
    max_embedding_inputs: int = _setting(2048, "texts in an embedding request")
    max_logits_mib: int = _setting(2048, "trtllm: logits that all prompts being scored may make the library hold")
    max_guide_chars: int = _setting(262_144, "characters in a schema or regex")
    max_guide_seconds: float = _setting(5.0, "time to compile a schema or regex", 0)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        given = {f: environment.get(variable(f.name)) for f in dataclasses.fields(cls)}
        return cls(**{f.name: parse(f, text, variable(f.name)) for f, text in given.items() if text})

    def to_environment(self) -> dict[str, str]:
        return {variable(name): str(value) for name, value in dataclasses.asdict(self).items()}


def variable(name: str) -> str:
    return f"TALLY_{name.upper()}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse(setting: "dataclasses.Field[Any]", text: str, source: str) -> Any:
    """The value of a setting that was typed as `text`, at the flag or variable `source`."""
    kind, minimum = type(setting.default), setting.metadata["minimum"]
    if kind is str:
        return text
    if kind is bool:
        if text.strip().lower() not in _BOOLEANS:
            raise TallyError(f"{source} must be true or false, got {text!r}.")
        return _BOOLEANS[text.strip().lower()]
    try:
        number = float(text) if kind is float else int(text)
    except ValueError:
        number = math.nan
    if not minimum <= number < math.inf:
        noun = "a whole number" if kind is int else "a number"
        raise TallyError(f"{source} must be {noun} of at least {minimum}, got {text!r}.")
    return number
