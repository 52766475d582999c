"""From text to token ids. The way back is `Vocabulary`, which knows each token's bytes."""

import dataclasses
import functools
import re
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from minigen.chat.template import ChatTemplate
from minigen.core.encoder import open_encoder
from minigen.core.errors import ModelError, RequestError
from minigen.core.load import Json, read_json
from minigen.core.vocabulary import Vocabulary

TAG = re.compile(r"<[^\s>]+>|\[/?\w+\]")
# Tags that are structure even where a checkpoint neither calls them special nor has them in its template.
MARKER = re.compile(r"<[|｜].+[|｜]>|</?(think|tool_call|tool_response)>|\[/?[A-Z_]+\]")
# No token may reach across this. Unicode sets these characters aside for programs, and no text will guess their order.
BREAK = "".join(secrets.SystemRandom().sample([chr(code) for code in range(0xFDD0, 0xFDF0)], 8))
ANY_BREAK = re.compile(f"{BREAK}|{re.escape(ascii(BREAK)[1:-1])}")  # a template may have escaped it
SLICE = 1 << 15  # characters, which take some tens of milliseconds to encode


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int, context: int) -> None:
        def optional(name: str) -> Json:
            return read_json(folder / name) if (folder / name).exists() else {}

        config = optional("tokenizer_config.json")
        named = _named_tokens(optional("special_tokens_map.json")) | _named_tokens(config)
        self.template = ChatTemplate(
            folder, config if config.get("chat_template") else optional("chat_template.json"), named
        )
        self._encoder, self._context = open_encoder(folder), context

        # Any of the three files, or all, may leave out an id on which the model ends its turn.
        eos_ids = [self._encoder.token_to_id(named.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            listed = optional(name).get("eos_token_id")
            eos_ids += listed if isinstance(listed, list) else [listed]
        turns = self._two_turns()
        if end_of_turn := TAG.match(turns.partition("An answer.")[2].strip()):
            eos_ids.append(self._encoder.token_to_id(end_of_turn[0]))
        usable = [token for token in eos_ids if type(token) is int and 0 <= token < vocab_size]
        if not usable:
            raise ModelError(f"{folder} names no end-of-text token (eos_token_id in config.json)")
        vocabulary = Vocabulary.from_file(folder / "tokenizer.json", eos_ids=usable)
        self.vocabulary = dataclasses.replace(vocabulary, tokens=vocabulary.tokens[:vocab_size])

        # Tokens that stand for structure. Other added tokens, such as Gemma's `<table>`, are ordinary text.
        is_version_1 = hasattr(self._encoder, "added_tokens")
        added = self._encoder.added_tokens if is_version_1 else self._encoder.get_added_tokens_decoder()
        markup = "".join([self.template.source, turns, *named.values()])
        self.controls: dict[str, int] = {
            entry.content: token
            for token, entry in added.items()
            if token < len(self.vocabulary) and (entry.special or _is_markup(entry.content, markup))
        }
        self.any_control = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")

    def _two_turns(self) -> str:
        turns = [{"role": "user", "content": "A question."}, {"role": "assistant", "content": "An answer."}]
        try:
            return self.template.render(turns, variables={"add_generation_prompt": False})
        except RequestError:
            return ""

    def escaped(self, value: Any, spared: Collection[str] = ()) -> Any:
        """Text, or JSON that holds text, with a break inside whatever would be read as a control token."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(member, spared) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item, spared) for item in value]
        if not isinstance(value, str):
            return value

        def broken(found: re.Match[str]) -> str:
            return found[0] if found[0] in spared else found[0][0] + BREAK + self.escaped(found[0][1:])

        return self.any_control.sub(broken, value)

    def encode_chat(self, rendered: str) -> list[int]:
        self._check(rendered)
        first, *others = ANY_BREAK.split(rendered)
        return self._encode(first) + [token for piece in others for token in self._encode_further(piece)]

    def encode_text(self, text: str) -> list[int]:
        self._check(text)
        ids = self._encode(text, add_special_tokens=True)
        added = self._encode("", add_special_tokens=True)[:1]
        return ids[1:] if added and ids[:2] == added * 2 else ids  # the text brought its own BOS

    def canonical(self, text: bytes) -> tuple[int, ...]:
        """The tokens that a text would have in the middle of a document, or none if it cannot be written."""
        pieces = self.escaped(text.decode(errors="replace")).split(BREAK)
        ids = [token for piece in pieces for token in self._encode_further(piece)]
        if b"".join(self.vocabulary.tokens[token] for token in ids if token < len(self.vocabulary)) == text:
            return tuple(ids)
        # It starts or ends inside a character, or the tokenizer's normaliser changed it.
        return tuple(map(self._byte_tokens.__getitem__, text)) if self._byte_tokens.keys() >= set(text) else ()

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.vocabulary.tokens) if len(text) == 1}

    def _encode_further(self, text: str) -> list[int]:
        """SentencePiece puts a space before a whole text, so this one is given a line break to follow."""
        if not self.vocabulary.strips_space:
            return self._encode(text)
        return self._encode("\n" + text)[len(self._encode("\n")) :]

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > SLICE:  # only the batch form lets other threads run meanwhile
            return list(self._encoder.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._encoder.encode(text, add_special_tokens=add_special_tokens).ids)

    def _check(self, text: str) -> None:
        """Refuse what is not Unicode, and what is far too long without the time that encoding all of it would take."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"prompt holds {text[error.start]!a}, which is not a Unicode character") from None
        count = 0
        for start in range(0, len(text) - 8 * SLICE, SLICE):
            count += len(self._encode(text[start : start + SLICE]))
            if count > 1.1 * self._context:
                raise RequestError(f"prompt has {len(text)} characters, far beyond a context of {self._context} tokens")


def _is_markup(text: str, markup: str) -> bool:
    return bool(MARKER.fullmatch(text) or (TAG.fullmatch(text) and text in markup))


def _named_tokens(config: Json) -> dict[str, str]:
    found = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in found.items() if key.endswith("_token") and isinstance(text, str)}
