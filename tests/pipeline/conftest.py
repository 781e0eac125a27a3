import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from tests.harness import SMOL, serve_in_process
from triton_tally.builder.build import build_engine
from triton_tally.engines.recipe import BuildOptions

T5 = "google-t5/t5-small"
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ greeting }}"
    "{% for m in messages %}[INST]{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.arguments | tojson }}{% endfor %}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="session")
def fallback_model(tmp_path_factory):
    """A model folder with no weights, and a SentencePiece tokenizer with byte fallback that adds BOS."""

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    corpus = ["the quick brown fox jumps over the lazy dog 你好", "def f(x): return the x + one, user assistant"]
    trained.train_from_iterator(corpus * 3, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[TOOL_CALLS]"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    merges = [tuple(merge) for merge in learnt["merges"]]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(special)
    folder = tmp_path_factory.mktemp("fallback")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(pieces) + 3, max_position_embeddings=1024).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def fallback_tokenizer(fallback_model):
    return AutoTokenizer.from_pretrained(fallback_model)


@pytest.fixture(scope="session")
def serve_unpaced(tmp_path_factory):
    """Starts `replay` for a model, unpaced so that a stream is cut at every token."""

    def start(model):
        directory = build_engine(
            str(model), "replay", BuildOptions(), print, tmp_path_factory.mktemp("replay") / "engine"
        )
        return serve_in_process(directory.path, pacing=False, gateway=False)

    return start


@pytest.fixture(scope="session")
def fallback(fallback_model, serve_unpaced):
    with serve_unpaced(fallback_model) as server:
        yield server


@pytest.fixture(scope="session")
def models_by_family(fallback_model):
    return {"byte-level": SMOL, "byte fallback": str(fallback_model), "no fallback": T5}


@pytest.fixture(scope="module", params=["byte-level", "byte fallback", "no fallback"])
def family_model(request, models_by_family):
    return models_by_family[request.param]
