"""Writes the files that derive from the declarations: the model configs and two reference pages."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from triton_tally.generate import metrics
from triton_tally.protocol import tensors
from triton_tally.protocol.model_names import ModelNames
from triton_tally.protocol.retrieval import RETRIEVAL_MODELS
from triton_tally.settings import Settings, flag
from triton_tally.triton.configs import config_text, model_configs, retrieval_configs

ROOT = Path(__file__).resolve().parent.parent
BEGIN, END = "<!-- Written by `make generated`. -->\n", "<!-- End of the generated part. -->\n"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def tensor_table(declared: Iterable[tensors.Tensor], batched: bool = True) -> str:
    def shape(tensor: tensors.Tensor) -> str:
        sizes = [1] if tensor.name == "text_output" else [1] * batched + list(tensor.shape)
        return f"`[{','.join(map(str, sizes))}]`"

    return table(["Name", "Type", "Shape", "Meaning"], ([f"`{t.name}`", t.dtype, shape(t), t.doc] for t in declared))


def tensor_reference() -> str:
    neutral = {name: f"`{value!r}`".lower() for name, value in tensors.NEUTRAL_VALUES.items()}
    refused = ([f"`{name}`", neutral.get(name, "none"), t.doc] for name, t in tensors.UNSUPPORTED.items())
    requests = {
        metrics.REQUESTS: f"Admitted requests that have ended, by `finish_reason`: {', '.join(metrics.OUTCOMES)}",
        metrics.REFUSALS: f"Requests that were not admitted, by `step` and by `reason`: {', '.join(metrics.REASONS)}",
        **metrics.RETRIEVAL_COUNTERS,
    }
    gauges = metrics.GAUGES | metrics.NVIDIA_GAUGES
    kinds = {"counter": metrics.COUNTERS | requests, "gauge": gauges, "histogram": metrics.HISTOGRAMS}
    samples = ([f"`{name}`", kind, text] for kind, group in kinds.items() for name, text in group.items())
    sections = [
        f"## Inputs\n\n{tensor_table(tensors.OPTIONS.values())}",
        f"### NVIDIA's inputs that are refused\n\n{table(['Name', 'Accepted value', 'Instead'], refused)}",
        "## Outputs\n",
        *(f"### {when}\n\n{tensor_table(group)}" for when, group in tensors.OUTPUT_GROUPS.items()),
        *(
            f"## `{name}` {side}\n\n{tensor_table(declared.values(), False)}"
            for name, model in RETRIEVAL_MODELS.items()
            for side, declared in (("inputs", model.inputs), ("outputs", model.outputs))
        ),
        f"## Metrics\n\n{table(['Name', 'Kind', 'Meaning'], samples)}",
    ]
    return "\n".join(sections)


def settings_reference() -> str:
    fields = dataclasses.fields(Settings)
    rows = (
        [f"`{flag(f.name)}`", "" if f.default == () else str(f.default).lower(), f.metadata["help"]] for f in fields
    )
    return table(["Flag", "Default", "Meaning"], rows)


def with_generated_part(page: Path, part: str, begin: str = BEGIN) -> str:
    """The page's text, with `part` between the comments `begin` and `END`."""
    text = page.read_text()
    return f"{text.split(begin)[0]}{begin}\n{part}\n{END}{text.split(END)[1]}"


def generated_files() -> dict[Path, str]:
    header = "# Written by `make generated` from triton_tally/protocol/tensors.py."
    configs = model_configs(ModelNames(), {}) | retrieval_configs()
    files = {
        ROOT / "model_repository" / n / "config.pbtxt": config_text(header, n, lines) for n, lines in configs.items()
    }
    for name, part in (("tensors.md", tensor_reference()), ("settings.md", settings_reference())):
        files[ROOT / "docs" / name] = with_generated_part(ROOT / "docs" / name, part)
    return files


if __name__ == "__main__":
    for path, content in generated_files().items():
        path.write_text(content)
