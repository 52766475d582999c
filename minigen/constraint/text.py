"""Constraints whose value is the text itself."""

import itertools
import re
from collections.abc import Iterable

from minigen.automata.completions import MAX_COMPLETION_BYTES
from minigen.automata.encoding import Encoding, encoded
from minigen.automata.pattern import parse_python
from minigen.automata.rules import grammar_term
from minigen.constraint.base import Constraint, checked
from minigen.core.errors import ConstraintError
from minigen.core.terms import literals

MAX_OPTIONS = 250_000


class Regex(Constraint[str]):
    """Texts for which `re.fullmatch(pattern, text, re.ASCII)` succeeds."""

    def __init__(self, pattern: str) -> None:
        if not isinstance(pattern, str):
            raise ConstraintError(f"pattern must be a string, not {type(pattern).__name__}")
        self._source = pattern
        self._term = checked(
            lambda: encoded(parse_python(pattern), Encoding.UTF8), f"the pattern {pattern!r:.80}", len(pattern)
        )


class Choice(Constraint[str]):
    """Exactly one of these texts."""

    def __init__(self, options: Iterable[str]) -> None:
        is_list = isinstance(options, Iterable) and not isinstance(options, str | dict)
        self._source = list(itertools.islice(options, MAX_OPTIONS + 1)) if is_list else []
        if len(self._source) > MAX_OPTIONS:
            raise ConstraintError(f"a choice is past the limit of {MAX_OPTIONS} options")
        if not self._source or not all(isinstance(option, str) for option in self._source):
            raise ConstraintError(f"options must be a list of one or more strings, not {options!r:.80}")
        if re.search("[\ud800-\udfff]", "".join(self._source)):
            raise ConstraintError("an option holds a lone surrogate, which has no UTF-8 form")
        self._term = encoded(literals(*self._source), Encoding.UTF8)
        if min(map(len, self._source)) > MAX_COMPLETION_BYTES:
            raise ConstraintError(f"even the shortest option is past the limit of {MAX_COMPLETION_BYTES} bytes")


class Grammar(Constraint[str]):
    """Texts that the rule `root` derives, in a context-free grammar written in llama.cpp's GBNF."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ConstraintError(f"a grammar must be a string, not {type(text).__name__}")
        self._source = text
        self._term = checked(lambda: grammar_term(text), "the grammar", len(text))
