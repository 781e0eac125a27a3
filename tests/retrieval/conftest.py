"""Tiny random models, saved as sentence-transformers saves real ones."""

import pytest

from tests.retrieval.support import CONTEXT, SIZE, WORDS


@pytest.fixture(scope="session")
def save_bert(tmp_path_factory):
    import torch
    import transformers

    def save(kind="BertModel", truncation_side="right", **config):
        folder = tmp_path_factory.mktemp("bert")
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", ":", "##s", "query", "passage", "a", *WORDS]
        (folder / "vocab.txt").write_text("\n".join(pieces))
        options = {"model_max_length": CONTEXT, "truncation_side": truncation_side}
        transformers.BertTokenizerFast.from_pretrained(folder, **options).save_pretrained(folder)
        sizes = {"hidden_size": SIZE, "intermediate_size": SIZE, "num_hidden_layers": 1, "num_attention_heads": 2}
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=len(pieces), initializer_range=0.5, **sizes, **config)
        getattr(transformers, kind)(config).save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def plain_embedder(save_bert):
    """It declares nothing, and its vectors have any length."""
    return save_bert()


@pytest.fixture(scope="session")
def search_embedder(save_bert, tmp_path_factory):
    """It declares prompts and smaller sizes, and gives unit vectors."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    prompts = {"query": "query: ", "passage": "passage: ", "topic": "sun sun: "}
    model = SentenceTransformer(save_bert(matryoshka_dimensions=[4, 8]), prompts=prompts, default_prompt_name="topic")
    model.append(Normalize())
    model.save(folder := str(tmp_path_factory.mktemp("search")), create_model_card=False)
    return folder


@pytest.fixture(scope="session")
def cross_encoder(save_bert):
    return save_bert("BertForSequenceClassification", num_labels=1)
