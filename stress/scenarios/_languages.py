"""Multilingual tokenizers with tiny vocabularies."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.whisper.tokenization_whisper import LANGUAGES


def _saved(folder: Path, tokens: list[str]) -> Path:
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate([*tokens, *"▁abc"])}, []))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    return folder


def whisper_tokenizer(folder: Path) -> Any:
    names = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "notimestamps"]
    return transformers.WhisperTokenizerFast.from_pretrained(_saved(folder, [f"<|{name}|>" for name in names]))


def nllb_tokenizer(folder: Path) -> Any:
    return transformers.NllbTokenizerFast.from_pretrained(_saved(folder, ["<s>", "<pad>", "</s>", "<unk>"]))
