"""Writes the table of trl's chat templates in docs/replies.md, by reading each one's own turn back."""

import tempfile
from pathlib import Path

from scripts.write_generated import ROOT, with_generated_part
from testbed.replies.pipeline import replay_directory, write_model
from testbed.replies.survey import survey, table
from testbed.replies.templates import templates

BEGIN = "<!-- Written by `python -m scripts.write_template_table`. -->\n"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        findings = survey(replay_directory(write_model(Path(folder, "model"), templates().values(), special=True)))
    path = ROOT / "docs" / "replies.md"
    path.write_text(with_generated_part(path, table(findings), BEGIN))
