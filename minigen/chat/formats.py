"""How one model marks its thoughts and its calls, as its own tokenizer and chat template show.

A marker may be a token of its own or plain text. A term is over bytes, so each such token is given one of the bytes
that UTF-8 never uses. It is then a symbol like any other: masks, budgets and drafts need nothing new for it, and no
constraint can let it into an answer.
"""

import copy
import dataclasses
import functools
import re
from typing import NamedTuple

from minigen.chat.tokenizer import TAG, Tokenizer
from minigen.core.errors import RequestError
from minigen.core.load import Json
from minigen.core.vocabulary import Vocabulary

THOUGHT_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this before a call, though its template does not
UNUSED_BYTES = bytes(range(0xF5, 0x100))

CALL_ID = "probe0id0"  # in a format, this stands for any nine letters or digits
PROBE_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {"name": "offered_probe", "description": "A probe.", "parameters": PROBE_PARAMETERS}
PROBE_FUNCTION = {"name": "called_probe", "arguments": {"probe_key": "probe_value"}}
PROBE_CALL = re.compile(r'called_probe(.+?)\{\s*"probe_key":\s*"probe_value"\s*\}', re.DOTALL)
EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


class CallFormat(NamedTuple):
    """Calls are written as: first NAME middle ARGUMENTS, any number of (between NAME middle ARGUMENTS), and last."""

    first: str
    middle: str
    between: str | None  # None if a turn holds only one call
    last: str

    def written(self, *calls: tuple[str, str]) -> str:
        """Calls, each given as its name and its arguments in JSON."""
        joined = (self.between or "").join(name + self.middle + arguments for name, arguments in calls)
        return self.first + joined + self.last

    @property
    def marker(self) -> str:
        """The tag that opens calls anywhere in prose. Without one, calls can only be the whole answer."""
        found = TAG.match(self.first)
        return found[0] if found else ""


DEFAULT_CALLS = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)

# Phi-4-mini's and Granite 3's templates show no call, but the models write a list of them after this token.
LIST_TOKEN, LIST_END_TOKEN = "<|tool_call|>", "<|/tool_call|>"
LISTED_CALLS = CallFormat(LIST_TOKEN + '[{"name": "', '", "arguments": ', '}, {"name": "', "}]")


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        known = (
            pair for pair in THOUGHT_MARKERS if pair[1] in tokenizer.controls or pair[1] in tokenizer.template.source
        )
        self.thought: tuple[str, ...] = next(known, ())  # its opener and closer

        prompt = self._render([], add_generation_prompt=True)
        own_calls = self._read_calls() if "offered_probe" in prompt else None
        self.calls = own_calls or DEFAULT_CALLS
        if not own_calls and LIST_TOKEN in tokenizer.controls:
            closer = LIST_END_TOKEN if LIST_END_TOKEN in tokenizer.controls else ""
            self.calls = LISTED_CALLS._replace(last="}]" + closer)
        self.shows_calls = own_calls is not None
        # SmolLM3's template asks for the default format, but never shows a past call.
        asks_for_them = '<tool_call>\n{"name"' in prompt if self.calls is DEFAULT_CALLS else self.calls.marker in prompt
        self.shows_tools = self.shows_calls or ("offered_probe" in prompt and asks_for_them)

        written = "".join([*self.thought, *filter(None, self.calls), "" if self.calls.marker else PYTHON_TAG])
        markers = dict.fromkeys(tokenizer.any_control.findall(written))
        self.symbols = {marker: bytes([byte]) for marker, byte in zip(markers, UNUSED_BYTES)}
        self.vocabulary = self._with_symbols(tokenizer.vocabulary)

    def encoded(self, text: str) -> bytes:
        """Text with markers, in the bytes of `vocabulary`."""
        data = text.encode()
        for marker, symbol in self.symbols.items():
            data = data.replace(marker.encode(), symbol)
        return data

    @functools.cached_property
    def when_asked_to_think(self) -> "ChatFormat":
        """A model may write `<think>` in letters, though its files never name it."""
        if self.thought:
            return self
        thinking = copy.copy(self)
        thinking.thought = THOUGHT_MARKERS[0]
        return thinking

    @functools.cached_property
    def literal_vocabulary(self) -> Vocabulary:
        """For a constraint that asks for a thought itself. The markers' tokens have their text, even if special."""
        controls, plain = self._tokenizer.controls, self._tokenizer.vocabulary
        markers = {controls[marker]: marker.encode() for marker in self.thought if marker in controls}
        return dataclasses.replace(plain, tokens=tuple(markers.get(id_, text) for id_, text in enumerate(plain.tokens)))

    def _with_symbols(self, vocabulary: Vocabulary) -> Vocabulary:
        controls = self._tokenizer.controls
        if not self.symbols and not any(vocabulary.tokens[token] for token in controls.values()):
            return vocabulary
        tokens = [b"" if max(text, default=0) in UNUSED_BYTES else text for text in vocabulary.tokens]
        for marker, token in controls.items():
            tokens[token] = self.symbols.get(marker, b"")
        return Vocabulary(tuple(tokens), vocabulary.eos_ids, vocabulary.strips_space)

    def _render(self, turns: list[Json], add_generation_prompt: bool = False) -> str:
        messages: list[Json] = [{"role": "user", "content": "A question."}, *turns]
        tools = [{"type": "function", "function": PROBE_TOOL}]
        try:
            rendered = self._tokenizer.template.render(
                messages, tools, {"add_generation_prompt": add_generation_prompt}
            )
        except RequestError:
            return ""
        return EMPTY_THOUGHT.sub("", rendered)

    def _read_calls(self) -> CallFormat | None:
        """Render a turn of plain text, one with a call and one with two, and read off what stands around the calls."""
        head, found, tail = self._render([{"role": "assistant", "content": "An answer."}]).partition("An answer.")
        call = {"id": CALL_ID, "type": "function", "function": PROBE_FUNCTION}
        one, two = (self._render([{"role": "assistant", "content": "", "tool_calls": [call] * n}]) for n in (1, 2))
        if not found or not one.startswith(head.rstrip()):
            return None
        match PROBE_CALL.split(one.removeprefix(head.rstrip()).removesuffix(tail)):
            case [first, middle, last] if first.strip() and not self._ends_turn(first + middle + last):
                parts = PROBE_CALL.split(two)
                between = parts[2] if len(parts) == 5 and not self._ends_turn(parts[2]) else None
                return CallFormat(first.lstrip(), middle, between, last.rstrip())
        return None

    def _ends_turn(self, text: str) -> bool:
        tokenizer = self._tokenizer
        return any(
            tokenizer.controls[found] in tokenizer.vocabulary.eos_ids for found in tokenizer.any_control.findall(text)
        )
