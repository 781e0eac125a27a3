"""A model for `replay` that needs no download. Its tokenizer and template are of the same kind as SmolLM2's."""

from itertools import product

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

NAME, VOCAB_SIZE, CONTEXT = "Small-Instruct", 5000, 8192
WORDS = (
    "a b c d e f g h i j k l one two three four five One Two Four Hi Hello world word the quick brown fox jumps over "
    "lazy dog system user assistant think tool call name arguments city weather Oslo "
    "Let me see line first second third last"
)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_small_model(folder):
    """Each of `WORDS` is one token, with a space before it or without. The end id is 2."""
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    filler = map("".join, product(" ", *["BCDFGJKLMNPQRSVWXZ"] * 3))
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*WORDS.split(), f" {WORDS}"] * 9 + list(filler), trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / NAME)
    LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT).save_pretrained(folder / NAME)
    return folder / NAME
