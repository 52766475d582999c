"""From a formula about strings to a term over their characters.

Until then every fact is opaque. Terms simplify by what they know of lengths, which a formula must not rely on.
"""

import functools

from minigen.automata.cache import memo
from minigen.automata.pattern import Lean, parse_ecma, parse_python
from minigen.automata.terms import EMPTY, And, Term, Words, follow, length, literals, parts_of, words
from minigen.schema.formats import FORMATS
from minigen.schema.logic import UNKNOWN, rewrite, signed


class Pattern(Term):
    def __init__(self, source: str) -> None:
        self.source = source


class MinLength(Term):
    def __init__(self, count: int) -> None:
        self.count = count


def constant(text: str) -> Term:
    """Lists of constants merge as terms do. The mark keeps "" from being taken for the empty term."""
    return literals('"' + text)


class Format(Term):
    def __init__(self, name: str) -> None:
        self.name = name


@memo
def string_term(formula: Term) -> Term:
    """The strings that satisfy a formula under every validator's reading."""

    def narrow(fact: Term, holds: bool) -> Term | None:
        if isinstance(fact, Pattern):
            return signed(parse_ecma(fact.source, Lean.SURELY if holds else Lean.POSSIBLY), holds)
        if isinstance(fact, MinLength):
            return signed(length(fact.count), holds)
        if isinstance(fact, Words):
            return signed(words(word[1:] for word in fact.options), holds)
        if isinstance(fact, Format):
            return signed(_format(fact.name, holds), holds)
        return EMPTY if fact is UNKNOWN else None

    return only_listed(rewrite(formula, narrow))


def only_listed(term: Term) -> Term:
    """Turn an enum with further conditions into the shorter enum that meets them."""
    listed = parts_of(term, And)[0]
    if listed is term or not isinstance(listed, Words):
        return term
    return words(word for word in listed.options if follow(term, word).nullable)


@functools.cache
def _format(name: str, holds: bool) -> Term:
    surely, possibly = FORMATS[name]
    return parse_python(surely if holds else rf"(?s)({possibly})\n?")  # some validators overlook a last newline
