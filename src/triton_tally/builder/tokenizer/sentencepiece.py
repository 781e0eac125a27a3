"""Converting SentencePiece's tokenizer.model. transformers 4 and 5 convert it differently, in the spaces."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from triton_tally.builder.tokenizer.merges import merges_of

_SPACE = "\u2581"


def from_sentencepiece(file: Path, settings: dict[str, Any]) -> Tokenizer | None:
    """None if there is no such file, or it is of another kind. `settings` is the model's tokenizer_config.json."""
    if not file.is_file():
        return None
    from google.protobuf.message import DecodeError
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    try:
        proto = ModelProto.FromString(file.read_bytes())
    except DecodeError:
        return None
    trainer, kinds = proto.trainer_spec, ModelProto.SentencePiece
    if not proto.pieces or trainer.model_type not in (trainer.BPE, trainer.UNIGRAM):
        return None
    tokenizer = Tokenizer(_model(proto))
    _set_space_handling(tokenizer, proto.normalizer_spec, settings)
    tokenizer.add_special_tokens([p.piece for p in proto.pieces if p.type in (kinds.CONTROL, kinds.UNKNOWN)])
    tokenizer.add_tokens([AddedToken(p.piece, normalized=False) for p in proto.pieces if p.type == kinds.USER_DEFINED])
    if trainer.bos_id >= 0 and settings.get("add_bos_token", True):
        bos = proto.pieces[trainer.bos_id].piece
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, trainer.bos_id)])
    return tokenizer


def _model(proto: Any) -> models.Model:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram([(p.piece, p.score) for p in proto.pieces], trainer.unk_id, trainer.byte_fallback)
    ranked = sorted((p for p in proto.pieces if p.type == p.NORMAL), key=lambda p: (-p.score, -len(p.piece)))
    return models.BPE(
        {p.piece: token for token, p in enumerate(proto.pieces)},
        merges_of([p.piece for p in ranked]),
        unk_token=proto.pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
    )


def _set_space_handling(tokenizer: Tokenizer, rules: Any, settings: dict[str, Any]) -> None:
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    adds_space = rules.add_dummy_prefix and settings.get("add_prefix_space") is not False
    # With `legacy: false`, the model was tuned without the space that SentencePiece puts after each special token.
    if adds_space and settings.get("legacy") is False:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    elif adds_space:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    spelling = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", 1, 0)] if adds_space else spelling)
