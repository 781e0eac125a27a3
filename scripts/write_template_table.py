"""Writes the table of trl's chat templates in docs/replies.md, by reading each one's own turn back."""

import tempfile
from pathlib import Path

from scripts.write_generated import ROOT
from testbed.replies.pipeline import replay_directory, write_model
from testbed.replies.survey import survey, table
from testbed.replies.templates import templates

BEGIN, END = "<!-- Written by `python -m scripts.write_template_table`. -->\n", "<!-- End of the generated part. -->\n"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        findings = survey(replay_directory(write_model(Path(folder, "model"), templates().values(), special=True)))
    path = ROOT / "docs" / "replies.md"
    page = path.read_text()
    path.write_text(f"{page.split(BEGIN)[0]}{BEGIN}\n{table(findings)}\n{END}{page.split(END)[1]}")
