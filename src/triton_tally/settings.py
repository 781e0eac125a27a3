"""Every setting and limit, declared once.

The setting `max_queue_size` is the flag `--max-queue-size` and the variable `TALLY_MAX_QUEUE_SIZE`. It is
also the key `max_queue_size`, in a config file and among the `parameters` of a config.pbtxt.
"""

import dataclasses
import difflib
import logging
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from configparser import ConfigParser
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from triton_tally.runtime.errors import TallyError

ADAPTER_NAME = re.compile(r"[^\s=]{1,128}")
_TRITONS_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")

SERVER_SETTINGS = (
    *("grace_seconds", "start_seconds", "hang_seconds", "stall_seconds", "gateway_workers"),
    *("max_connections", "max_choices", "max_prompts", "cors_origins", "ssl_certfile", "ssl_keyfile"),
    "require_keys",
    *("database", "journal_dir"),  # also because Triton shows any client a model's parameters
)
"""These hold for the whole server. Each of the others can differ from model to model."""

RETRIEVAL_SETTINGS = (
    *("embedding_model", "embedding_prompts", "embedding_dimensions", "embedding_price"),
    *("rerank_model", "rerank_price"),
)
"""These concern no language model."""


def _setting(
    default: Any,
    description: str,
    minimum: int = 1,
    *,
    maximum: float = math.inf,
    form: str = "",
    choices: tuple[str, ...] = (),
) -> Any:
    """`form` says what a text is, for the help. Those that are paths start from a config file's own folder."""
    metadata = {"help": description, "minimum": minimum, "maximum": maximum, "form": form, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    engine_dir: str = _setting("", "engine directory to serve; by default the one built last", form="DIR")
    served_model_name: str = _setting("", "the model's name in Triton and at the gateway")
    decoupled: bool = _setting(
        True, "serve and export: if off, `ensemble` answers /infer and unary gRPC, and `ensemble_stream` streams"
    )
    lora: tuple[str, ...] = _setting((), "a PEFT adapter, from a folder or the hub; repeatable", form="NAME=PATH")
    lora_dir: str = _setting("", "folder from which admin keys may load adapters while serving", form="DIR")
    max_loras: int = _setting(8, "adapters that may be loaded from `lora_dir` at a time")
    max_lora_rank: int = _setting(16, "trtllm: largest rank of an adapter from `lora_dir`")
    chat_template: str = _setting("", "file with a Jinja chat template that replaces the model's", form="FILE")
    reply_format: str = _setting(
        "auto", "the model family's syntax for reasoning and tool calls; `plain` reads neither"
    )
    generation_defaults: bool = _setting(
        False, "take what a request leaves unset from the model's generation_config.json"
    )
    allowed_image_hosts: str = _setting(
        "", "hosts that images may be fetched from, each as HOST or HOST:PORT; by default none", form="LIST"
    )
    embedding_model: str = _setting(
        "", "sentence-transformers model for `embeddings`: a hub id or a folder", form="HUB_ID_OR_DIR"
    )
    embedding_prompts: str = _setting("", "prompts by name, added to those of the embedding model", form="JSON")
    embedding_dimensions: str = _setting(
        "", "smaller sizes that the embedding model allows, such as 256,512, or `any`", form="LIST"
    )
    rerank_model: str = _setting(
        "", "sentence-transformers cross-encoder for `rerank`: a hub id or a folder", form="HUB_ID_OR_DIR"
    )
    trust_remote_code: bool = _setting(False, "run Python code that comes with a model")
    llm_options: str = _setting("", "trtllm: YAML file of further LLM API options", form="FILE")
    gpus: str = _setting(
        "", "trtllm: the GPUs for this model, such as 0,1; by default the first that it needs", form="LIST"
    )
    gpu_memory_fraction: float = _setting(
        0.0, "trtllm: share of the free GPU memory for the KV cache; 0 leaves it to TensorRT-LLM", 0, maximum=1
    )
    cache_mib: int = _setting(512, "openvino: size of the KV cache, raised to hold one full context")
    image_cache_mib: int = _setting(256, "openvino: size of the cache of encoded images", 0)
    speculate: str = _setting(
        "auto", "openvino: `auto` guesses tokens from earlier text, for the same answer sooner", choices=("auto", "off")
    )
    reproducible: bool = _setting(False, "openvino: logprobs that are the same to the bit in any batch; slower")
    replay_step_ms: float = _setting(0.0, "replay: milliseconds per token", 0)
    pacing: bool = _setting(True, "send waiting tokens in one response; if off, each token is a response")

    database: str = _setting(
        "", "usage database: sqlite:///FILE, postgresql://... or none; by default an SQLite file", form="URL"
    )
    journal_dir: str = _setting("", "folder where usage records wait until they are in the database", form="DIR")
    prices: str = _setting("", "per million tokens, such as input=0.10,cached_input=0.025,output=0.40", form="PRICES")
    embedding_price: str = _setting("", "price per million tokens of the embedding model", form="PRICE")
    rerank_price: str = _setting("", "price per million tokens of the rerank model", form="PRICE")
    request_log: bool = _setting(True, "log a line of JSON for each request")

    max_batch_size: int = _setting(0, "requests that generate at once; 0 leaves it to the engine", 0)
    max_queue_size: int = _setting(1024, "requests that may wait for a slot in the batch; more are refused", 0)
    deadline_seconds: float = _setting(3600.0, "time for one request, waiting included; 0 is no limit", 0)
    grace_seconds: float = _setting(30.0, "time that open requests get to finish at shutdown", 0)
    start_seconds: float = _setting(1800.0, "time for the server to load its models, once built; 0 is no limit", 0)
    hang_seconds: float = _setting(30.0, "time without a heartbeat before a process is restarted; 0 is never", 0)
    engine_hang_seconds: float = _setting(
        300.0, "time without progress before a busy engine counts as dead; 0 is never", 0
    )
    stall_seconds: float = _setting(
        60.0, "gateway: time that a client may leave its request unsent or its answer unread"
    )
    gateway_workers: int = _setting(1, "gateway: processes, each of which can use one core", maximum=256)
    max_connections: int = _setting(4096, "gateway: open connections, of all its workers together")
    require_keys: bool = _setting(False, "gateway: demand a key even while the database has none")
    cors_origins: str = _setting("", "gateway: origins whose pages may call it, with commas between, or *", form="LIST")
    ssl_certfile: str = _setting("", "gateway: serve HTTPS with this PEM certificate chain", form="FILE")
    ssl_keyfile: str = _setting("", "gateway: the certificate's key, if it is not in the same file", form="FILE")

    max_body_bytes: int = _setting(32 << 20, "size of a request")
    max_prompt_chars: int = _setting(4_000_000, "characters in a prompt, checked before tokenizing")
    max_messages: int = _setting(4096, "entries in `messages`, their tool calls, and entries in `tools`")
    max_images: int = _setting(100, "images in a prompt")
    max_image_bytes: int = _setting(20 << 20, "size of one image's file")
    max_image_pixels: int = _setting(64 << 20, "pixels in one image, checked before decoding", maximum=170_000_000)
    image_fetch_seconds: float = _setting(10.0, "time to fetch one image, redirects included", 0)
    max_json_depth: int = _setting(64, "nesting of any JSON in a request")
    max_stop_words: int = _setting(256, "stop strings in a request")
    max_bad_words: int = _setting(1024, "bad words in a request")
    max_word_chars: int = _setting(256, "characters in one stop string, bad word, biased word or namespace")
    max_bias_entries: int = _setting(4096, "biased tokens in a request")
    max_beam_width: int = _setting(8, "largest `beam_width`")
    max_logprobs: int = _setting(20, "alternatives that a request may ask for at each token", 0, maximum=1024)
    max_open_logprobs: int = _setting(
        2_000_000, "logprobs in the open requests that ask for over 20 alternatives, or for chosen ids in a prompt"
    )
    max_choices: int = _setting(128, "gateway: largest `n`")
    max_prompts: int = _setting(256, "gateway: prompts in a request, times `n`")
    max_embedding_inputs: int = _setting(2048, "texts to embed, or documents to rerank, in a request")
    max_logits_mib: int = _setting(2048, "trtllm: memory for the logits of all prompts that a TensorRT engine scores")
    max_guide_chars: int = _setting(262_144, "characters in a schema or regex")
    max_guide_seconds: float = _setting(5.0, "time to compile a schema or regex", 0)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Settings":
        return cls(**read_variables(environment))

    def to_environment(self) -> dict[str, str]:
        return {variable(name): _written(value) for name, value in dataclasses.asdict(self).items()}

    def with_parameters(self, parameters: Mapping[str, str], model: str) -> "Settings":
        """These settings, overridden by the `parameters` in the config.pbtxt of the Triton model `model`."""
        known = self.to_parameters()
        for name in sorted(parameters.keys() - known.keys() - set(_TRITONS_PARAMETERS)):
            hint = " It is a setting of the whole server." if name in SERVER_SETTINGS else suggestion(name, known)
            logging.getLogger(__name__).warning(f"The parameter {name} of {model} is ignored.{hint}")
        given = {name: text for name, text in parameters.items() if name in known}
        changes = {name: parse(name, text, f"The parameter {name} of {model}") for name, text in given.items()}
        return dataclasses.replace(self, **changes)

    def to_parameters(self) -> dict[str, str]:
        values = dataclasses.asdict(self)
        return {name: _written(value) for name, value in values.items() if name not in SERVER_SETTINGS}

    @property
    def most_held_adapters(self) -> int:
        """From `lora_dir`. Each may have been replaced, with open requests that still use its earlier weights."""
        return 2 * self.max_loras

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's folder or hub id, by its name."""
        adapters: dict[str, str] = {}
        for entry in self.lora:
            name, _, path = entry.partition("=")
            if not (ADAPTER_NAME.fullmatch(name) and path.strip() and "\n" not in path):
                raise TallyError(
                    f"--lora must be NAME=PATH, with a name of up to 128 characters and no spaces, got {entry!r}."
                )
            if name in adapters:
                raise TallyError(f"--lora must give each adapter a name of its own, got {name} twice.")
            adapters[name] = path
        return adapters


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Settings)}


def read_variables(environment: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """The settings that variables give. An empty one gives none."""
    return {name: parse(name, text, variable(name)) for name in SETTINGS if (text := environment.get(variable(name)))}


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known name. It is empty if none is near."""
    by_spelling = {each.lower().replace("-", "_"): each for each in known}
    nearest = difflib.get_close_matches(name.lower().replace("-", "_"), by_spelling, n=1)
    return f" Did you mean {by_spelling[nearest[0]]}?" if nearest else ""


def variable(name: str) -> str:
    return f"TALLY_{name.upper()}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse(name: str, text: str, source: str) -> Any:
    """The value of the setting `name` that was typed as `text`, at the flag, variable or key `source`."""
    kind, rules = type(SETTINGS[name].default), SETTINGS[name].metadata
    if kind is tuple:
        return tuple(line.strip() for line in text.split("\n") if line.strip())
    if kind is str:
        return parse_choice(text, source, rules["choices"]) if rules["choices"] else text
    if kind is bool:
        return parse_boolean(text, source)
    return parse_number(text, source, kind, rules["minimum"], rules["maximum"])


def parse_number(text: str, source: str, kind: type, minimum: int, maximum: float) -> Any:
    with suppress(ValueError):
        if minimum <= (number := kind(text)) <= maximum and number != math.inf:
            return number
    noun = "a whole number" if kind is int else "a number"
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise TallyError(f"{source} must be {noun} {bounds}, got {text!r}.")


def parse_boolean(text: str, source: str) -> bool:
    if (value := ConfigParser.BOOLEAN_STATES.get(text.strip().lower())) is None:
        raise TallyError(f"{source} must be true or false, got {text!r}.")
    return value


def parse_choice(text: str, source: str, choices: Collection[str]) -> str:
    if (choice := text.strip().lower()) not in choices:
        raise TallyError(f"{source} must be {' or '.join(choices)}, got {text!r}.{suggestion(text, choices)}")
    return choice


def _written(value: Any) -> str:
    """As `parse` reads it."""
    return "\n".join(value) if isinstance(value, tuple) else str(value)
