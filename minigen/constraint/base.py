"""What all constraints share."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from minigen.automata.completions import ANY_BYTES, MAX_COMPLETION_BYTES, TOO_LONG
from minigen.automata.lazy import with_space_dropped
from minigen.automata.limits import within_build_limit
from minigen.automata.texts import Text
from minigen.core.errors import ConstraintError
from minigen.core.terms import Term, derive_all
from minigen.core.vocabulary import Vocabulary
from minigen.masks.guide import Guide
from minigen.masks.processor import LogitsProcessor

T_co = TypeVar("T_co", covariant=True)


class Constraint(Generic[T_co]):
    """The base of every constraint, by the type of its `Result.value`. Each is pickled and copied as its arguments."""

    _source: Any  # what it was made from
    _term: Term  # over bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._source!r})"

    def matches(self, text: str) -> bool:
        """Whether this text can be generated."""
        return derive_all(self._term, text.encode(errors="surrogatepass")).nullable

    def compile(self, vocabulary: Vocabulary) -> Guide:
        if not isinstance(vocabulary, Vocabulary):
            raise ConstraintError(f"expected a Vocabulary such as engine.vocabulary, not {type(vocabulary).__name__}")
        return Guide(with_space_dropped(self._term) if vocabulary.strips_space else self._term, vocabulary)

    def logits_processor(self, vocabulary: Vocabulary, max_tokens: int | None = None) -> LogitsProcessor:
        """For mlx-lm's `logits_processors`. With `max_tokens`, each answer is complete within that many."""
        return LogitsProcessor(self.compile(vocabulary)._guide, max_tokens)

    def _parse(self, text: str) -> T_co:
        """The `value` of a result."""
        return cast(T_co, text)


def why_no_match(term: Term, what: str, source_size: int = 0) -> str | None:
    """None if a match is known."""
    found = within_build_limit(lambda: ANY_BYTES.search(term), f"the search for a match of {what}", source_size)
    if isinstance(found, Text) and found.size > MAX_COMPLETION_BYTES:
        found = TOO_LONG
    if isinstance(found, Text):
        return None
    if found.limit:
        return f"no match for {what} was found within the limits ({found.limit})"
    return f"nothing can match {what}"


def checked(build: Callable[[], Term], what: str, source_size: int) -> Term:
    """Build a term, and refuse it unless a match is known."""
    term = within_build_limit(build, what, source_size)
    if problem := why_no_match(term, what, source_size):
        raise ConstraintError(problem)
    return term
