"""From text to ids."""

import re
import secrets
from typing import Any

from tokenizers import AddedToken, Tokenizer

from triton_tally.store.directory import EngineDir, damaged


class Encoder:
    def __init__(self, directory: EngineDir) -> None:
        try:
            self._tokenizer = tokenizer = Tokenizer.from_file(str(directory.tokenizer_file))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(directory.path, f"tokenizer.json: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        sample = tokenizer.encode("a")
        self._opening = sample.ids[: sample.sequence_ids.index(0)] if 0 in sample.sequence_ids else []
        special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        # Matches the first character of each, overlapping ones included.
        self._special = re.compile(f"(?=(?:{'|'.join(map(re.escape, special)) or '(?!)'})).", re.DOTALL)
        self._divider = f"~{secrets.token_hex(8)}~"
        tokenizer.add_tokens([AddedToken(self._divider, normalized=False)])
        self._divider_id = tokenizer.token_to_id(self._divider)

    def encode(self, text: str) -> list[int]:
        """As the tokenizer does it, except that a text that brings its own BOS gets no second one."""
        ids, opening = self._ids(text, add_special_tokens=True), len(self._opening)
        return ids[opening:] if ids[opening : 2 * opening] == self._opening else ids

    def encode_bare(self, text: str) -> list[int]:
        """With nothing added."""
        return [token for token in self._ids(text, add_special_tokens=False) if token != self._divider_id]

    def as_text(self, value: Any) -> Any:
        """JSON in which `encode_bare` will find no special token.

        A divider goes inside whatever spells one. It is a token of its own, which is dropped again.
        """
        if isinstance(value, str):
            return self._special.sub(lambda first: first[0] + self._divider, value)
        if isinstance(value, list):
            return [self.as_text(entry) for entry in value]
        if isinstance(value, dict):
            return {self.as_text(key): self.as_text(entry) for key, entry in value.items()}
        return value

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL and skips offsets.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
