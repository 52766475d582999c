"""From text to token ids, which is the job of the `tokenizers` library. The way back is `vocabulary.py`."""

from pathlib import Path
from typing import Any

import tokenizers

from minigen.core.errors import ModelError


def open_encoder(folder: Path) -> Any:
    """An object that can encode. The file may ask for texts to be cut or padded to one length, which is turned off."""
    path = folder / "tokenizer.json"
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # version 1 of the library
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # the library raises a plain Exception
        raise ModelError(f"{path} is missing or cannot be read: {error}") from error
    return tokenizer


def encode(folder: Path, text: str) -> list[int]:
    return list(open_encoder(folder).encode(text).ids)
