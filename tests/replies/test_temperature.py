"""The gateway's default temperature gives way to the model's, under --generation-defaults."""

import dataclasses

import msgspec
import pytest

from testbed.replies.pipeline import Pipeline
from testbed.replies.templates import QUESTION


@pytest.mark.parametrize(
    ("applied", "defaults", "asked", "expected"),
    [
        (False, {"temperature": 0.6}, None, 1.0),
        (True, {"temperature": 0.6}, None, 0.6),
        (True, {"temperature": 0.6}, 1.0, 1.0),
        (True, {}, None, 1.0),
        (True, {}, 0.0, 0.0),
    ],
)
def test_the_temperature_of_a_gateway_request(directories, applied, defaults, asked, expected):
    manifest = msgspec.structs.replace(directories[True].manifest, sampling_defaults=defaults)
    steps = Pipeline(dataclasses.replace(directories[True], manifest=manifest), "a", generation_defaults=applied)
    assert steps.job(messages=[QUESTION], temperature=asked).request.sampling.temperature == expected
