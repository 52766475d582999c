"""An answer as a sequence of stages: a thought, then prose, calls or a constrained answer.

All of them together are one term. So the budget counts what the later stages will need, and a token may straddle a
border. No text can be read in two ways, which lets `policies/tracker.py` find the borders again by their markers.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from minigen.automata.boolean import all_of, negate
from minigen.automata.completions import is_live
from minigen.automata.encoding import Encoding, encoded
from minigen.automata.lazy import Lazy, with_space_dropped, without_prefix
from minigen.chat.formats import CALL_ID, PYTHON_TAG, ChatFormat
from minigen.chat.tokenizer import TAG
from minigen.core import charset
from minigen.core.terms import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    EPSILON,
    Term,
    any_of,
    cat,
    chars,
    derive_all,
    exactly,
    literals,
    repeat,
)

WHITESPACE = b" \t\n"
MAX_GAP = 4  # bytes of whitespace beside a marker
ID = repeat(chars(charset.union(charset.span(48, 57), charset.span(65, 90), charset.span(97, 122))), 9, 9)

# A "continued" thought is open and already has words. With "raw", the caller writes the turn by hand, and markers are
# text that a constraint may well ask for.
Thought = Literal["open", "continued", "optional", "none", "raw"]


class ToolTerms(NamedTuple):
    tools: dict[str, Term]  # the arguments of each, by name
    required: bool = False
    several: bool = True


def is_a_thought(answer: Term, chat_format: ChatFormat) -> bool:
    """Whether each text of a constraint starts with the model's own marker for a thought."""
    return bool(chat_format.thought) and not _starting_otherwise(answer, [chat_format.thought[0].encode()])


class Stages:
    def __init__(
        self, chat_format: ChatFormat, strips_space: bool, thought: Thought, answer: Term | None, calls: ToolTerms
    ):
        """Without an `answer`, the model writes prose."""
        self.chat_format, self.strips_space, self.thought, self.calls = chat_format, strips_space, thought, calls
        self.is_prose = answer is None
        self.lead = WHITESPACE if self.is_prose and not calls.required else b""  # may come before a first marker
        self.opener, self.closer = map(chat_format.encoded, chat_format.thought or ("", ""))
        self.call_marker = chat_format.encoded(chat_format.calls.marker) if calls.tools else b""
        # Free text also ends where the model spells a marker out, rather than with its token.
        self.ends_of = {
            "thought": {self.closer, "".join(chat_format.thought[1:]).encode()} if chat_format.thought else set(),
            "text": {self.call_marker, chat_format.calls.marker.encode()} if self.call_marker else set(),
        }
        self.call_starts = self._call_starts() if calls.tools else []
        self._answer = answer
        if answer and chat_format.thought and thought != "raw":
            # An answer may not pose as a thought, unless the constraint leaves no other way.
            self._answer = _starting_otherwise(answer, map(str.encode, chat_format.thought))
            if not self._answer:
                self._answer, self.thought = answer, "none" if thought == "optional" else thought
        self._body = self._choice()
        # Whitespace after a thought belongs to neither stage. A space is the answer's own if it can start with one,
        # and a line break if it cannot do without.
        self.gap = b"\n" + bytes(byte for byte in b" \t" if answer is None or derive_all(answer, [byte]) is EMPTY)
        spaces = [bytes([byte]) for byte in self.gap]
        self._after_gap = _starting_otherwise(self._body, spaces) if self.may_think else None
        if self._after_gap is None:
            self.gap = b""

    @property
    def may_think(self) -> bool:
        return self.thought in ("open", "continued", "optional")

    def term(self) -> Term:
        whole = self._body
        if self.may_think:
            rest = cat(_gap(self.gap), self._after_gap or self._body)
            thinking = cat(self._free_text_until(self.chat_format.thought[1], self.chat_format.thought), rest)
            opened = cat(_gap(self.lead), exactly(self.opener), thinking)
            whole = any_of(whole, opened) if self.thought == "optional" else thinking
        return with_space_dropped(whole) if self.strips_space else whole

    def call_head(self) -> re.Pattern[bytes]:
        """Matches from the start of a call, or the end of the arguments before it, up to its own arguments."""
        form = self.chat_format.calls
        texts = [form.first, PYTHON_TAG + form.first, form.between or form.first, form.middle]
        *starts, middle = map(self.chat_format.encoded, texts)
        starts.append(starts[0].replace(self.call_marker, form.marker.encode(), 1))
        pattern = b"(?:%s)(.+?)%s" % (b"|".join(map(re.escape, starts)), re.escape(middle))
        return re.compile(pattern.replace(CALL_ID.encode(), rb"\w{9}"))

    def _choice(self) -> Term:
        """Calls, prose that may lead to calls, or the constrained answer."""
        form = self.chat_format.calls
        calls = cat(self._markup(form.first), self._from_name()) if self.calls.tools else EMPTY
        if PYTHON_TAG in self.chat_format.symbols:
            calls = any_of(calls, cat(self._markup(PYTHON_TAG), calls))
        if self.calls.required:
            return calls
        markers = [*self.chat_format.thought, *([form.marker, *TAG.findall(form.last)] if self.call_marker else [])]
        text = self._answer or _free_text(markers)
        if self.is_prose and self.call_marker:
            after_marker = cat(self._markup(form.first.removeprefix(form.marker)), self._from_name())
            return any_of(text, cat(self._free_text_until(form.marker, markers), after_marker))
        if self.is_prose and self.calls.tools:  # only the start of the answer tells prose from a call
            call_like = cat(_gap(self.lead), literals(form.first.partition(":")[0]), ANYTHING)
            prose = all_of(negate(call_like), _without(markers))
            return any_of(encoded(prose, Encoding.UTF8), cat(_gap(self.lead), calls))
        return any_of(_starting_otherwise(text, self.call_starts) or EMPTY, calls)

    def _from_name(self) -> Term:
        form, middle = self.chat_format.calls, self._markup(self.chat_format.calls.middle)
        call = any_of(*(cat(exactly(name.encode()), middle, term) for name, term in self.calls.tools.items()))
        if form.between is None or not self.calls.several:
            return cat(call, self._markup(form.last))
        # A line break after the last call must not commit the model to another.
        last = cat(self._markup(form.last), exactly(b"", b"\n") if form.last else EPSILON)
        return cat(call, MoreCalls(call, self._markup(form.between), last))

    def _call_starts(self) -> list[bytes]:
        """An answer that starts with one of these is a call."""
        form = self.chat_format.calls
        if form.marker:
            return [self.call_marker]
        if self.is_prose:  # up to the first key, so that a call with other spacing does not pass for prose
            starts = [form.first.partition(":")[0]]
        else:  # JSON that fits the schema may well start with the same key
            starts = [form.first + name + form.middle.partition(CALL_ID)[0] for name in self.calls.tools]
        if PYTHON_TAG in self.chat_format.symbols:
            starts.append(PYTHON_TAG)
        return list(map(self.chat_format.encoded, starts))

    def _markup(self, text: str) -> Term:
        first, *others = (exactly(self.chat_format.encoded(piece)) for piece in text.split(CALL_ID))
        return cat(first, *(cat(ID, piece) for piece in others))

    def _free_text_until(self, marker: str, markers: Iterable[str]) -> Term:
        """Text without any of the `markers`, and then this one."""
        spelled_out = encoded(_until(marker, markers), Encoding.UTF8)
        if marker not in self.chat_format.symbols:
            return spelled_out
        return any_of(cat(_free_text(markers), self._markup(marker)), spelled_out)


class MoreCalls(Lazy):
    def __init__(self, call: Term, between: Term, last: Term) -> None:
        self.call, self.between, self.last = call, between, last
        self.nullable, self.min_length = last.nullable, last.min_length

    def expand(self) -> Term:
        return any_of(self.last, cat(self.between, self.call, self))


def thought_term(markers: tuple[str, ...], thought: Thought) -> Term:
    """A thought in a plain request's text, with the whitespace after it. It never forbids a token."""
    if thought in ("none", "raw"):
        return EMPTY
    opener, closer = markers
    opening = cat(_gap(WHITESPACE), literals(opener)) if thought == "optional" else EPSILON
    return cat(opening, _until(closer, [closer]), _gap(WHITESPACE))


def _until(marker: str, markers: Iterable[str]) -> Term:
    goes_past_one = cat(ANYTHING, literals(*markers), ANY_CHAR, ANYTHING)
    return all_of(cat(ANYTHING, literals(marker)), negate(goes_past_one))


def _free_text(markers: Iterable[str]) -> Term:
    return encoded(_without(markers), Encoding.UTF8)


def _without(markers: Iterable[str]) -> Term:
    return negate(cat(ANYTHING, literals(*markers), ANYTHING))


def _gap(whitespace: bytes) -> Term:
    return repeat(chars(charset.of(whitespace.decode())), 0, MAX_GAP)


def _starting_otherwise(term: Term, starts: Iterable[bytes]) -> Term | None:
    """The matches that start with none of these, if there are any."""
    narrowed = term
    for start in starts:
        if derive_all(term, start) is not EMPTY:
            narrowed = without_prefix(narrowed, start)
    return narrowed if narrowed is term or is_live(narrowed) else None
