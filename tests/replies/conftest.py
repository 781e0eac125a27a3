from functools import cache

import pytest

from testbed.replies.pipeline import Pipeline, replay_directory, write_model
from testbed.replies.templates import templates
from triton_tally.replies.families import markers
from triton_tally.replies.table import FAMILIES

# One for each family, and for each way in which a template is difficult.
SOME = (
    *("cohere", "deepseek_r1_distill", "deepseekv3_v2", "deepseekv3_v5", "deepseekv4_1_flash", "gemma3", "gemma4_v10"),
    *("glm4moe", "glm5", "gptoss", "idefics3", "inkling", "lfm2", "lfm2_2_5", "llama3_1", "mistral"),
    *("mistral_medium_3_5", "muse_glimmer", "olmo3_instruct", "qwen2_5", "qwen3", "qwen3_6", "qwen3_coder_v2"),
    "smollm2",
)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """By whether their markers are special tokens."""
    sources = [markers(family, calls=True, reasoning=True) for family in FAMILIES.values()]
    sources += [templates()[name] for name in ("inkling", "muse_glimmer")]
    return {s: write_model(tmp_path_factory.mktemp("replies") / "model", sources, special=s) for s in (True, False)}


@pytest.fixture(scope="session")
def directories(models):
    return {special: replay_directory(model) for special, model in models.items()}


@pytest.fixture(scope="session")
def pipeline(directories):
    """For the name of one of trl's templates, or a template's source."""

    @cache
    def make(template, special=True, **settings):
        return Pipeline(directories[special], template if "{" in template else templates()[template], **settings)

    return make


@pytest.fixture(params=["some", pytest.param("others", marks=pytest.mark.slow)])
def names(request):
    return SOME if request.param == "some" else [name for name in templates() if name not in SOME]
