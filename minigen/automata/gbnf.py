r"""A parser for GBNF, llama.cpp's notation for grammars. Each rule becomes a term over characters and rule names.

root ::= item ("," item)*      # a rule goes on until the next one starts
item ::= [a-z]{1,8} | "[" root "]" | "\x00" .
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from minigen.core import charset
from minigen.core.memo import meter
from minigen.core.regex import MAX_COUNT, MAX_GROUP_DEPTH
from minigen.core.terms import ANY_CHAR, Term, any_of, cat, chars, literals, repeat
from minigen.errors import ConstraintError

MAX_GRAMMAR_LENGTH = 1 << 20

SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*")
PIECE = re.compile(
    r"""(?P<definition>[\w-]+)[ \t]*::=
      | (?P<name>[\w-]+)
      | "(?P<literal>(?:[^"\\]|\\.)*+)"
      | \[(?P<class>(?:[^]\\]|\\.)*+)\]
      | \{(?P<counts>\s*\d+\s*(?:,\s*\d*\s*)?)\}
      | (?P<sign>[|().*+?])
      | (?P<end>\Z)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
CHARACTER = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."
ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-^'}
COUNTS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
PROBLEMS = {'"': "unclosed '\"'", "[": "unclosed '['", "{": "expected a repeat such as {2}, {2,} or {2,5}"}
PROBLEMS |= dict.fromkeys("<!", "tokens such as <think> or <[1000]> are not supported")


class Name(Term):
    """One symbol that no real text holds. It stands for a rule, until `rules.py` puts the rule in its place."""

    def __init__(self, name: str) -> None:
        self.name = name


class Definition(NamedTuple):
    body: Term
    line: int
    size: int  # in pieces of syntax
    uses: dict[str, int]  # each rule that it names, with the line


class Piece(NamedTuple):
    kind: str
    text: str
    line: int


def rule_error(problem: str, rule: str, line: int) -> ConstraintError:
    return ConstraintError(f"{problem}, in rule {rule!r:.60} at line {line}" if rule else f"{problem}, at line {line}")


def parse_gbnf(source: str) -> dict[str, Definition]:
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise ConstraintError(f"the grammar has {len(source)} characters; the limit is {MAX_GRAMMAR_LENGTH}")
    return _Parser(source.removeprefix("\ufeff")).definitions()


class _Parser:
    def __init__(self, source: str) -> None:
        self.rule = ""
        self.uses: dict[str, int] = {}
        self.taken = 0
        self.pieces = self.cut(source)
        self.next = next(self.pieces)

    def cut(self, source: str) -> Iterator[Piece]:
        at, previous, line = 0, 0, 1
        while True:
            meter.work(300)
            space = SPACE.match(source, at)
            at = space.end() if space else at
            line += len(re.findall("\r\n?|\n", source[previous:at]))
            found = PIECE.match(source, at)
            if not found or not found.lastgroup:
                raise rule_error(PROBLEMS.get(source[at], f"unexpected {source[at]!r}"), self.rule, line)
            yield Piece(found.lastgroup, found[found.lastgroup], line)
            previous, at = at, found.end()

    def take(self) -> Piece:
        piece, self.next = self.next, next(self.pieces)
        self.taken += 1
        return piece

    def next_is(self, signs: str) -> bool:
        return self.next.kind == "sign" and self.next.text in signs

    def error(self, problem: str, piece: Piece) -> ConstraintError:
        return rule_error(problem, self.rule, piece.line)

    def definitions(self) -> dict[str, Definition]:
        found: dict[str, Definition] = {}
        while self.next.kind != "end":
            if self.next.kind != "definition":
                raise self.error(f"expected 'name ::=', not {self.next.text!r:.40}", self.next)
            self.rule, self.uses, self.taken = self.next.text, {}, 0
            start = self.take()
            if self.rule in found:
                raise self.error(f"line {found[self.rule].line} already defines this rule", start)
            body = self.alternation(depth=0)
            found[self.rule] = Definition(body, start.line, self.taken, self.uses)
        return found

    def alternation(self, depth: int) -> Term:
        options = [self.sequence(depth)]
        while self.next_is("|"):
            self.take()
            options.append(self.sequence(depth))
        return any_of(*options)

    def sequence(self, depth: int) -> Term:
        parts = []
        while self.next.kind not in ("definition", "end") and not self.next_is("|)"):
            parts.append(self.repeated(depth))
        return cat(*parts)

    def repeated(self, depth: int) -> Term:
        term = self.atom(depth)
        while self.next.kind == "counts" or self.next_is("*+?"):
            depth = self.deeper(depth)
            term = repeat(term, *self.counts(self.take()))
        return term

    def deeper(self, depth: int) -> int:
        if depth == MAX_GROUP_DEPTH:
            raise self.error(f"groups and repeats nest more than {MAX_GROUP_DEPTH} deep", self.next)
        return depth + 1

    def counts(self, piece: Piece) -> tuple[int, float]:
        if piece.kind == "sign":
            return COUNTS[piece.text]
        low, comma, high = (part.strip() for part in piece.text.partition(","))
        if max(float(low), float(high or 0)) >= MAX_COUNT:
            raise self.error(f"a repeat's count must be below {MAX_COUNT}", piece)
        if not high:
            return int(low), math.inf if comma else int(low)
        if int(low) > int(high):
            raise self.error("a repeat's lower count exceeds its upper count", piece)
        return int(low), int(high)

    def atom(self, depth: int) -> Term:
        piece = self.take()
        match piece.kind, piece.text:
            case "name", name:
                self.uses.setdefault(name, piece.line)
                return Name(name)
            case "literal", text:
                return literals("".join(self.character(one, piece) for one in re.findall(CHARACTER, text, re.DOTALL)))
            case "class", _:
                return self.bracket_class(piece)
            case "sign", ".":
                return ANY_CHAR
            case "sign", "(":
                body = self.alternation(self.deeper(depth))
                if not self.next_is(")"):
                    raise self.error("unclosed '('", piece)
                self.take()
                return body
        raise self.error("nothing to repeat", piece)

    def bracket_class(self, piece: Piece) -> Term:
        spans = []
        for first, last in re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", piece.text.removeprefix("^"), re.DOTALL):
            low, high = ord(self.character(first, piece)), ord(self.character(last or first, piece))
            if low > high:
                raise self.error(f"bad character range {first + '-' + last!r}", piece)
            spans.append(charset.span(low, high))
        outside = charset.complement(charset.union(*spans))
        return chars(outside if piece.text.startswith("^") else charset.complement(outside))

    def character(self, written: str, piece: Piece) -> str:
        if len(written) == 2:
            if written[1] not in ESCAPES:
                raise self.error(f"bad escape {written!r}", piece)
            return ESCAPES[written[1]]
        code = ord(written) if len(written) == 1 else int(written[2:], 16)
        is_in_a_range = piece.kind == "class" and code <= 0x10FFFF  # where surrogates are simply left out
        if not charset.contains(charset.ANY, code) and not is_in_a_range:
            raise self.error(f"{written!r} is not a Unicode character", piece)
        return chr(code)
