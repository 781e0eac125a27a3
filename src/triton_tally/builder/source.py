"""Reading a Hugging Face model, from the hub or a folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_tally.protocol.errors import TallyError, first_line

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


@dataclass(frozen=True)
class Source:
    name: str
    config: Any
    tokenizer: Any
    end_ids: tuple[int, ...]

    @classmethod
    def load(cls, name: str, trust_remote_code: bool) -> "Source":
        """Everything but the weights."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        folder = _fetch(name, _SMALL_FILES)
        if not (folder / "config.json").is_file():
            raise TallyError(f"{name} is not a Hugging Face model: it has no config.json.")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            declared = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
            if (folder / "generation_config.json").is_file():
                declared.append(GenerationConfig.from_pretrained(folder).eos_token_id)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise TallyError(
                    f"{name} needs to run its own Python code: read it, then pass --trust-remote-code."
                ) from None
            raise TallyError(f"Cannot load {name}: {first_line(error)}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TallyError(f"{name} has no tokenizer.json, and transformers cannot make one for it.")
        ids = [i for entry in declared for i in (entry if isinstance(entry, list) else [entry])]
        return cls(name, config, tokenizer, tuple(dict.fromkeys(i for i in ids if i is not None)))

    def weights(self) -> Path:
        """The checkpoint's folder. Pickled weights are fetched only where there are no others."""
        folder = _fetch(self.name, [*_SMALL_FILES, "model*.safetensors"])
        return folder if any(folder.glob("*.safetensors")) else _fetch(self.name, ["pytorch_model*.bin"])

    def context_length(self, limit: int | None) -> int:
        text = self.config.get_text_config()
        declared = next(filter(None, (getattr(text, key, None) for key in _CONTEXT_KEYS)), None)
        if declared and limit and limit > declared:
            raise TallyError(f"--max-seq-len must be at most {self.name}'s {declared}, got {limit}.")
        if length := limit or declared:
            return length
        raise TallyError(f"{self.name} does not state its context length: pass --max-seq-len.")

    def chat_templates(self) -> dict[str, str]:
        template = self.tokenizer.chat_template
        return {"default": template} if isinstance(template, str) else dict(template or {})

    def special_tokens(self) -> dict[str, str]:
        return {k: v for k, v in self.tokenizer.special_tokens_map.items() if isinstance(v, str)}


def _fetch(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        raise TallyError(
            f"Cannot find the model {name}: it is not a folder, and the Hugging Face Hub did not give it "
            f"({first_line(error)}). A gated model needs HF_TOKEN."
        ) from None
