"""Converting Mistral's tekken.json, a byte-level BPE. transformers needs mistral-common for that."""

from base64 import b64decode
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from triton_tally.builder.tokenizer.merges import merges_of
from triton_tally.runtime.model_files import read_json
from triton_tally.text.vocabulary import BYTE_LEVEL_CODES

# Files before version 7 do not list their special tokens. They all have these, from id 0 on.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def from_tekken(file: Path) -> Tokenizer:
    tekken = read_json(file)
    config = tekken["config"]
    listed = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    names = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    special = [names.get(token, f"<SPECIAL_{token}>") for token in range(config["default_num_special_tokens"])]
    used = tekken["vocab"][: config["default_vocab_size"] - len(special)]
    pieces = [b64decode(entry["token_bytes"]).decode("latin-1").translate(BYTE_LEVEL_CODES) for entry in used]
    ids = {piece: token for token, piece in enumerate(special + pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges_of(pieces), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(config["pattern"]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ids["<s>"])])
    tokenizer.add_special_tokens(special)
    return tokenizer
