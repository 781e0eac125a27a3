"""A context that YaRN extends past the length that the config declares."""

import json
import shutil

from tests.trtllm.support import CONTEXT, TORCH, build, installed


def test_the_staged_config_states_the_extended_length_and_the_original_one(byte_model, tmp_path):
    model = shutil.copytree(byte_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    rope = "rope_parameters" if "rope_parameters" in config else "rope_scaling"  # as transformers 5 and 4 write it
    config[rope] = (config.get(rope) or {}) | {"rope_type": "yarn", "factor": 4.0}
    (model / "config.json").write_text(json.dumps(config))
    with installed(TORCH):
        directory = build(model, tmp_path / "engine")
    staged = json.loads((directory.path / "model" / "config.json").read_text())
    assert staged["max_position_embeddings"] == directory.manifest.context_length == 4 * CONTEXT
    assert staged[rope]["original_max_position_embeddings"] == CONTEXT
