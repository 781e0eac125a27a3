"""Checking all that one model needs before Triton is started on it, where a fault would show only after minutes."""

import dataclasses
from pathlib import Path

from triton_tally.adapters.peft import load_adapters
from triton_tally.preprocess.template import ChatTemplate
from triton_tally.protocol.model_names import ModelNames
from triton_tally.server.repository import ServedModel
from triton_tally.settings import Settings
from triton_tally.store.directory import EngineDir


def served_model(directory: EngineDir, settings: Settings) -> ServedModel:
    """Its paths are absolute, so that they hold wherever Triton runs."""
    ChatTemplate(directory.manifest, settings.chat_template, settings.reply_format)
    load_adapters(settings, directory)
    settings = dataclasses.replace(
        settings,
        engine_dir=str(directory.path),
        chat_template=_absolute(settings.chat_template),
        llm_options=_absolute(settings.llm_options),
        lora=tuple(f"{name}={_absolute(place)}" for name, place in settings.adapters.items()),
    )
    return ServedModel(ModelNames.for_public_name(settings.served_model_name), settings)


def _absolute(place: str) -> str:
    """A hub id stays as it is."""
    return str(Path(place).absolute()) if place and Path(place).exists() else place
