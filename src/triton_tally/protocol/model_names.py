"""The Triton models that make up one served model."""

import re
from dataclasses import dataclass

DEFAULT = "ensemble"
STEPS = ("preprocessing", "tensorrt_llm", "postprocessing")
MARK = "tally_entry_point"
"""A parameter in the config of each model's main ensemble, by which clients find Tally's models among others."""
EXPORT_AGAIN = "This model's folders are of an earlier Tally, and lack a tensor: run `tally export` again"

_FOLDER_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class ModelNames:
    ensemble: str = DEFAULT

    @classmethod
    def for_public_name(cls, name: str) -> "ModelNames":
        """A name that suits no folder, such as a hub id, is only for the gateway's clients."""
        return cls(name if suits_a_folder(name) else DEFAULT)

    @classmethod
    def of_step(cls, step: str, role: str) -> "ModelNames":
        return cls() if step == role else cls(step.removesuffix(f"_{role}"))

    @property
    def sync(self) -> str:
        return f"{self.ensemble}_sync"

    @property
    def legacy(self) -> str:
        return f"{self.ensemble}_legacy"

    def step(self, role: str) -> str:
        return role if self.ensemble == DEFAULT else f"{self.ensemble}_{role}"

    @property
    def every(self) -> list[str]:
        return [self.ensemble, self.sync, self.legacy, *map(self.step, STEPS)]


def suits_a_folder(name: str) -> bool:
    return bool(_FOLDER_NAME.fullmatch(name))
