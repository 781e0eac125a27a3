"""A real model on the CPU: OpenVINO's paged attention, under a scheduler and a sampler of our own."""

import os

# OpenVINO reports its usage to a third party, unless this is set before it is imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# oneDNN would keep a second reference to each kernel, and so undo the limit on them in runner.py.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "0")
