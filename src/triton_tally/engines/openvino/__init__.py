"""A real model on the CPU: OpenVINO's paged attention, under a scheduler and a sampler of our own."""

import os

# OpenVINO reports its usage to a third party, unless this is set before it is imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
