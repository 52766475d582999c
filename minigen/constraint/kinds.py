"""The constraints that users write. Each holds one term, knows no model, and may be shared freely."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from minigen.automata.endings import ANY_BYTES, MAX_ENDING_BYTES
from minigen.automata.guide import Guide
from minigen.automata.pattern import parse_python
from minigen.automata.spelling import Spelled, Style, spelled
from minigen.automata.terms import ANYTHING, EMPTY, EPSILON, Term, all_of, any_of, cat, derive, follow, literals, negate
from minigen.core.vocabulary import Vocabulary
from minigen.errors import ConstraintError
from minigen.schema.classes import schema_of
from minigen.schema.grammar import FLEXIBLE_SPACE, Options, Value
from minigen.schema.keywords import KEYWORDS, Reader

MAX_SCHEMA_BYTES = 8 << 20
SPACE = literals(" ")


class Constraint:
    """Each kind is pickled and copied as its arguments, and compiled again from them."""

    def __init__(self, term: Term, what: str) -> None:
        self._term = term
        searches_lost = ANY_BYTES.searches_lost
        ending = ANY_BYTES.of(term)
        if not ending and ANY_BYTES.searches_lost == searches_lost:
            raise ConstraintError(f"nothing can match {what}")
        if not ending or ending.size > MAX_ENDING_BYTES:
            raise ConstraintError(f"no match for {what} was found within the limits on size and search")

    def matches(self, text: str) -> bool:
        """Whether this text can be generated."""
        return follow(self._term, text.encode(errors="surrogatepass")).nullable

    def compile(self, vocabulary: Vocabulary) -> Guide:
        if not isinstance(vocabulary, Vocabulary):
            raise ConstraintError(f"expected a Vocabulary such as engine.vocabulary, not {type(vocabulary).__name__}")
        return self._guide(vocabulary, vocabulary.strips_space)

    def _guide(self, vocabulary: Vocabulary, strips_space: bool) -> Guide:
        return Guide(self._start(strips_space), vocabulary)

    def _start(self, strips_space: bool) -> Term:
        """If the decoder drops a leading space, one more may come, and must where the text starts with one."""
        term = self._term
        if not strips_space:
            return term
        if derive(term, ord(" ")) is EMPTY or not isinstance(term, Spelled):
            return any_of(cat(SPACE, term), term)
        return spelled(any_of(cat(SPACE, term.text), all_of(term.text, negate(cat(SPACE, ANYTHING)))), Style.UTF8)

    def _parse(self, text: str) -> Any:
        """The `value` of a result."""
        return text


class Regex(Constraint):
    """Texts for which `re.fullmatch(pattern, text, re.ASCII)` succeeds."""

    def __init__(self, pattern: str) -> None:
        if not isinstance(pattern, str):
            raise ConstraintError(f"pattern must be a string, not {type(pattern).__name__}")
        self._pattern = pattern
        with _refusing_deep_nesting("the pattern"):
            super().__init__(spelled(parse_python(pattern), Style.UTF8), f"the pattern {pattern!r:.80}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Regex, (self._pattern,)

    def __repr__(self) -> str:
        return f"Regex({self._pattern!r})"


class Choice(Constraint):
    """Exactly one of these texts."""

    def __init__(self, options: Iterable[str]) -> None:
        self._options = list(options) if isinstance(options, Iterable) and not isinstance(options, str | dict) else []
        if not self._options or not all(isinstance(option, str) for option in self._options):
            raise ConstraintError(f"options must be a list of one or more strings, not {options!r:.80}")
        if any("\ud800" <= character <= "\udfff" for character in "".join(self._options)):
            raise ConstraintError("an option holds a lone surrogate, which has no UTF-8 form")
        super().__init__(spelled(literals(*self._options), Style.UTF8), "the options")

    def __reduce__(self) -> tuple[Any, ...]:
        return Choice, (self._options,)

    def __repr__(self) -> str:
        return f"Choice({self._options!r})"


class JsonSchema(Constraint):
    """JSON that is valid under a schema: a dict, a boolean, JSON text, or a class with `model_json_schema()`.

    Where an object declares its keys and says nothing of others, only those are written, unless `extra_keys`.
    """

    def __init__(
        self, schema: Any, *, extra_keys: bool = False, whitespace: Literal["flexible", "compact"] = "flexible"
    ) -> None:
        if whitespace not in ("flexible", "compact"):
            raise ConstraintError(f"whitespace must be 'flexible' or 'compact', not {whitespace!r}")
        self._model: Any = schema if hasattr(schema, "model_json_schema") else None
        with _refusing_deep_nesting("the schema"):
            reader = Reader(_plain_json(schema))
            self._schema = reader.document.root.value
            self._settings: dict[str, Any] = {"extra_keys": extra_keys, "whitespace": whitespace}
            options = Options(FLEXIBLE_SPACE if whitespace == "flexible" else EPSILON, bool(extra_keys))
            term = Value(reader.read(), options)
            try:
                super().__init__(term, "the schema")
            except ConstraintError as error:
                raise ConstraintError(f"{error}: {_blame(reader, options)}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(JsonSchema, **self._settings), (self._model or self._schema,)

    def __repr__(self) -> str:
        return f"JsonSchema({self._model or self._schema!r})"

    def _parse(self, text: str) -> Any:
        return getattr(self._model, "model_validate_json", json.loads)(text)


@functools.lru_cache(maxsize=32)
def from_json(kind: str, source: str, extra_keys: bool = False, whitespace: Any = "flexible") -> Constraint:
    """A constraint from the wire or a file. The same ones come again and again, and reuse keeps their masks ready."""
    value = json.loads(source)
    if kind in ("regex", "choice"):
        return Regex(value) if kind == "regex" else Choice(value)
    return JsonSchema(value, extra_keys=extra_keys, whitespace=whitespace)


def _blame(reader: Reader, options: Options) -> str:
    """Name the deepest subschema that nothing fits, leaving out those inside one that can be met without them."""
    culprit = None
    met: set[str] = set()
    for place, subschema in sorted(reader.subschemas.values(), key=lambda entry: entry[0].pointer.count("/")):
        if not met.isdisjoint(itertools.accumulate(f"{step}/" for step in place.pointer.split("/"))):
            continue
        if ANY_BYTES.of(Value(subschema, options)):
            met.add(place.pointer + "/")
        else:
            culprit = place, subschema
    if not culprit:
        return "it is false"
    place, subschema = culprit
    keywords, advice = [keyword for keyword in place.value if keyword in KEYWORDS], ""
    if not options.extra_keys and ANY_BYTES.of(Value(subschema, options._replace(extra_keys=True))):
        advice = " without undeclared keys (see extra_keys)"
    elif reader.unique_at and not {"not", "if", "oneOf"}.isdisjoint(keywords):
        advice = f" (uniqueItems, as at #{reader.unique_at[0]}, cannot be enforced under a negation)"
    return f"no value meets {', '.join(keywords)} at #{place.pointer}{advice}"


def _plain_json(schema: Any) -> Any:
    """A private copy, in JSON's own types."""
    try:
        schema = schema_of(schema) if hasattr(schema, "model_json_schema") else schema
    except Exception as error:
        raise ConstraintError(f"{schema!r:.60} has no JSON Schema: {error}") from error
    try:
        text = schema if isinstance(schema, str | bytes) else json.dumps(schema)
        if len(text) > MAX_SCHEMA_BYTES:
            raise ConstraintError(f"the schema has {len(text)} bytes; the limit is {MAX_SCHEMA_BYTES}")
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema is not JSON: {error}") from None


@contextlib.contextmanager
def _refusing_deep_nesting(what: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ConstraintError(f"{what} nests too deeply") from None
