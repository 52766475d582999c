r"""A parser for GBNF, llama.cpp's notation for grammars. Each rule becomes a term over characters and rule names.

    root ::= item ("," item)*      # a rule goes on until the next one starts
    item ::= [a-z]{1,8} | "[" root "]" | "\x00" .

A rule's body is a regular expression with other atoms, and with spaces between them, so this extends the core's parser.
"""

import bisect
import re
from dataclasses import dataclass
from typing import NamedTuple

from minigen.core import charset
from minigen.core.errors import ConstraintError
from minigen.core.regex import MAX_GROUP_DEPTH, SIGNS, Parser
from minigen.core.terms import ANY_CHAR, Term, cat, chars, literals, repeat

MAX_GRAMMAR_LENGTH = 1 << 20

SPACE = r"(?:\s+|#[^\r\n]*)*"
RULE_START = r"([\w-]+)[ \t]*::="
ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-^'}
NO_ATOM = dict.fromkeys("*+?{", "nothing to repeat")
NO_ATOM |= dict.fromkeys("<!", "tokens such as <think> or <[1000]> are not supported")


@dataclass(eq=False)
class Name(Term):
    """One symbol that no real text holds. It stands for a rule, until `rules.py` puts the rule in its place."""

    name: str


class Definition(NamedTuple):
    body: Term
    line: int
    size: int  # in atoms
    uses: dict[str, int]  # each rule that it names, with the line


def rule_error(problem: str, rule: str, line: int) -> ConstraintError:
    return ConstraintError(f"{problem}, in rule {rule!r:.60} at line {line}" if rule else f"{problem}, at line {line}")


def parse_gbnf(source: str) -> dict[str, Definition]:
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise ConstraintError(f"the grammar has {len(source)} characters; the limit is {MAX_GRAMMAR_LENGTH}")
    return GrammarParser(source.removeprefix("\ufeff")).definitions()


class GrammarParser(Parser):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.line_ends = [found.end() for found in re.finditer("\r\n?|\n", source)]
        self.rule, self.size = "", 0  # of the rule being read, as are the rules that it uses
        self.uses: dict[str, int] = {}

    def line_of(self, at: int) -> int:
        return bisect.bisect_right(self.line_ends, at) + 1

    def error(self, problem: str, at: int) -> ConstraintError:
        return rule_error(problem, self.rule, self.line_of(at))

    def definitions(self) -> dict[str, Definition]:
        rules: dict[str, Definition] = {}
        self.take(SPACE)
        while (start := self.at) < len(self.source):
            if not (found := self.take(RULE_START)):
                [unexpected, *_] = self.source[start : start + 40].splitlines()
                raise self.error(f"expected 'name ::=', not {unexpected!r}", start)
            self.rule, self.size, self.uses = found[1], 0, {}
            if self.rule in rules:
                raise self.error(f"line {rules[self.rule].line} already defines this rule", start)
            body = self.alternation()
            rules[self.rule] = Definition(body, self.line_of(start), self.size, self.uses)
        return rules

    def sequence(self) -> Term:
        parts = []
        self.take(SPACE)
        while not self.take(rf"(?=[|)]|{RULE_START}|\Z)"):
            parts.append(self.repeated())
        return cat(*parts)

    def repeated(self) -> Term:
        term, depth = self.atom(), self.depth
        while self.take(SPACE) and (counts := self.counts()):  # a repeat may itself be repeated
            term, depth = repeat(term, *counts), depth + 1
            if depth > MAX_GROUP_DEPTH:
                raise self.error(f"groups and repeats nest more than {MAX_GROUP_DEPTH} deep", self.at)
        return term

    def counts(self) -> tuple[int, float] | None:
        start = self.at
        if found := self.take(r"[*+?]"):
            return SIGNS[found[0]]
        if not self.next_is("{"):
            return None
        if not (found := self.take(r"\{\s*(\d+)\s*(?:(,)\s*(\d*)\s*)?\}")):
            raise self.error("expected a repeat such as {2}, {2,} or {2,5}", start)
        return self.counts_in_braces(found)

    def atom(self) -> Term:
        self.size += 1
        start, first = self.at, self.source[self.at]
        if found := self.take(r"[\w-]+"):
            self.uses.setdefault(found[0], self.line_of(start))
            return Name(found[0])
        if self.take('"'):
            return self.literal(start)
        if found := self.take(r"\[(\^?)\]"):  # in a regular expression, that "]" would be a member
            return chars(charset.ANY if found[1] else ())
        if first == "[":
            return chars(self.bracket_class())
        if self.take(r"\."):
            return ANY_CHAR
        if self.take(r"\("):
            return self.group(start)
        raise self.error(NO_ATOM.get(first, f"unexpected {first!r}"), start)

    def literal(self, start: int) -> Term:
        pieces = []
        while not self.take('"'):
            if self.at == len(self.source):
                raise self.error("unclosed '\"'", start)
            plain = self.take(r'[^"\\]+')
            pieces.append(plain[0] if plain else chr(self.member()))
        text = "".join(pieces)
        if surrogate := re.search("[\ud800-\udfff]", text):  # in a class, these are simply left out
            raise self.error(f"{surrogate[0]!a} is not a Unicode character", start)
        return literals(text)

    def member(self) -> int:
        start = self.at
        if found := self.take(r"\\(x[\dA-Fa-f]{2}|u[\dA-Fa-f]{4}|U[\dA-Fa-f]{8})"):
            if int(found[1][1:], 16) > 0x10FFFF:
                raise self.error(f"{found[0]!r} is not a Unicode character", start)
            return int(found[1][1:], 16)
        self.at += 1
        if self.source[start] != "\\":
            return ord(self.source[start])
        if not self.next_is("".join(ESCAPES)):
            raise self.error(f"bad escape {self.source[start : start + 2]!r}", start)
        self.at += 1
        return ord(ESCAPES[self.source[start + 1]])
