"""From text or chat messages to token ids. The way back is `Vocabulary`, which knows each token's bytes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from minigen.core.vocabulary import Vocabulary
from minigen.errors import ModelError, RequestError
from minigen.files import read_model_json
from minigen.text.chat import ChatTemplate


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int, context: int) -> None:
        config = read_model_json(folder / "tokenizer_config.json", required=False)
        named = _special_tokens(read_model_json(folder / "special_tokens_map.json", required=False))
        named |= _special_tokens(config)
        self.chat = ChatTemplate(folder, config, named)
        self._encoder = _open(folder / "tokenizer.json")

        # Any one of the three files may leave out an id on which the model ends its turn.
        eos_ids = [self._encoder.token_to_id(named.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            listed = read_model_json(folder / name, required=False).get("eos_token_id")
            eos_ids += listed if isinstance(listed, list) else [listed]
        usable = [token for token in eos_ids if type(token) is int and 0 <= token < vocab_size]
        if not usable:
            raise ModelError(f"{folder} names no end-of-text token (eos_token_id in config.json)")
        vocabulary = Vocabulary.from_file(folder / "tokenizer.json", eos_ids=usable)
        self.vocabulary = dataclasses.replace(vocabulary, tokens=vocabulary.tokens[:vocab_size])
        self._context, self._longest_text = context, context * max(map(len, vocabulary.tokens))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None = None) -> list[int]:
        return self._encode(self.chat.render(messages, tools), add_special_tokens=False)  # the template adds them

    def encode_text(self, text: str) -> list[int]:
        ids = self._encode(text, add_special_tokens=True)
        added = self._encode("", add_special_tokens=True)[:1]
        return ids[1:] if added and ids[:2] == added * 2 else ids  # the text brought its own BOS

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > max(self._longest_text, 1 << 20):  # refused without the time that encoding it would take
            raise RequestError(f"prompt has {len(text)} characters, far beyond a context of {self._context} tokens")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"prompt holds {text[error.start]!a}, which is not a Unicode character") from None
        return list(self._encoder.encode(text, add_special_tokens=add_special_tokens).ids)


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    found = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in found.items() if key.endswith("_token") and isinstance(text, str)}


def _open(path: Path) -> Any:
    """An object that can encode, from either interface of `tokenizers`, with stored truncation and padding off."""
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        if hasattr(tokenizer, "compile"):  # 1.x
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # the library raises a plain Exception
        raise ModelError(f"{path} is missing or cannot be read: {error}") from error
    return tokenizer
