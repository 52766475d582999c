"""The constraint for JSON: what it takes as a schema, and what it says when nothing can match."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from minigen.automata.completions import is_live
from minigen.automata.limits import MAX_BUILD_WORK, WorkStopped, with_work_limit, within_build_limit
from minigen.constraint.base import Constraint, why_no_match
from minigen.constraint.sizes import MAX_JSON_BYTES, too_large
from minigen.core.errors import ConstraintError
from minigen.core.load import Json
from minigen.core.terms import EPSILON, Term
from minigen.schema import classes, intent
from minigen.schema.keywords import KEYWORDS, MAX_JSON_DEPTH, SchemaReader
from minigen.schema.values import FLEXIBLE_SPACE, MAX_NESTING, Options, value_term

if TYPE_CHECKING:
    from typing_extensions import TypeForm

BLAME_WORK = 5_000_000  # for finding the place at which nothing matches
MAX_TYPE_NESTING = 200  # Pydantic's parser reads no deeper

T = TypeVar("T")
Whitespace = Literal["flexible", "compact"]


class JsonSchema(Constraint[T]):
    """JSON that is valid under a schema: a dict, a boolean, JSON text, or any type that Pydantic can validate.

    The schema is read as its author means it: where an object declares its keys and says nothing of others, only
    those are written, for example. `extra_keys=True` asks for the standard's reading instead.
    """

    _any_order = False

    @overload
    def __init__(
        self: "JsonSchema[Any]",
        schema: Json | bool | str | bytes,
        *,
        extra_keys: bool = ...,
        whitespace: Whitespace = ...,
    ) -> None: ...
    @overload
    def __init__(self, schema: "TypeForm[T]", *, extra_keys: bool = ..., whitespace: Whitespace = ...) -> None: ...
    @overload
    def __init__(
        self: "JsonSchema[Any]", schema: Any, *, extra_keys: bool = ..., whitespace: Whitespace = ...
    ) -> None: ...

    def __init__(self, schema: Any, *, extra_keys: bool = False, whitespace: Whitespace = "flexible") -> None:
        if whitespace not in ("flexible", "compact"):
            raise ConstraintError(f"whitespace must be 'flexible' or 'compact', not {whitespace!r}")
        self._settings: dict[str, Any] = {"extra_keys": extra_keys, "whitespace": whitespace}
        self._type = schema if classes.is_type(schema) else None
        self._loads: Callable[[str], Any] = json.loads
        if self._type is not None:
            schema, self._loads = classes.describe(schema)
        space = FLEXIBLE_SPACE if whitespace == "flexible" else EPSILON
        max_depth = MAX_NESTING if self._type is None else MAX_TYPE_NESTING
        options = Options(space, bool(extra_keys), max_depth, any_order=self._any_order or bool(extra_keys))
        self._schema, size = _plain_json(schema)
        self._source = self._schema if self._type is None else self._type
        if not extra_keys and (key := wrapper_key(self._schema)):
            raise ConstraintError(f"this is {intent.WRAPPERS[key]}, and no schema; pass what is under {key!r}")

        def build() -> tuple[SchemaReader, Term]:
            reader = SchemaReader(self._schema, literally=options.extra_keys)
            return reader, value_term(reader.read(), options)

        reader, self._term = within_build_limit(build, "the schema", size)
        self._has_unique = bool(reader.unique_at)
        self._has_description = any(place.value.get("description") for place, _ in reader.subschemas.values())
        if problem := why_no_match(self._term, "the schema"):
            with contextlib.suppress(WorkStopped, RecursionError):
                deeper = options._replace(max_depth=len(reader.subschemas))  # a shortest value uses none twice
                if deeper.max_depth > max_depth and with_work_limit(MAX_BUILD_WORK, lambda: _has_match(reader, deeper)):
                    raise ConstraintError(f"every match of the schema nests past the limit of {max_depth} levels")
                problem += ": " + with_work_limit(BLAME_WORK, lambda: _blame(reader, options))
            raise ConstraintError(problem)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(JsonSchema, **self._settings), (self._source,)

    def _parse(self, text: str) -> T:
        return self._loads(text)

    def _dump(self, value: Any) -> str:
        """The JSON of a plain value or, for a Python type, of an instance."""
        if self._type is None:
            return json.dumps(value, ensure_ascii=False)
        import pydantic_core

        return pydantic_core.to_json(value, by_alias=True).decode()


class ArgumentsSchema(JsonSchema[Any]):
    """For the arguments of a call, which may come in any order."""

    _any_order = True


def wrapper_key(schema: Any) -> str | None:
    return intent.wrapper_key(schema, set(KEYWORDS))


def _plain_json(schema: Any) -> tuple[Any, int]:
    """A private copy in JSON's own types, and its size."""
    try:
        if problem := too_large(schema, MAX_JSON_DEPTH):
            raise ConstraintError(f"the schema {problem}")
        text = schema if isinstance(schema, str | bytes) else json.dumps(schema)
        if len(text) > MAX_JSON_BYTES:
            raise ConstraintError(f"the schema has {len(text)} bytes; the limit is {MAX_JSON_BYTES}")
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text), len(text)
    except RecursionError:
        raise ConstraintError("the schema nests too deeply") from None
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema is not JSON: {error}") from None


def _has_match(reader: SchemaReader, options: Options) -> bool:
    return is_live(value_term(reader.read(), options))


def _blame(reader: SchemaReader, options: Options) -> str:
    """Name the deepest subschema that nothing fits, leaving out those inside one that can be met without them."""
    culprit = None
    met: set[str] = set()
    for place, subschema in sorted(reader.subschemas.values(), key=lambda entry: entry[0].pointer.count("/")):
        if not met.isdisjoint(itertools.accumulate(f"{step}/" for step in place.pointer.split("/"))):
            continue
        if is_live(value_term(subschema, options)):
            met.add(place.pointer + "/")
        else:
            culprit = place, subschema
    if not culprit:
        return "it is false"
    place, subschema = culprit
    keywords, advice = [keyword for keyword in place.value if keyword in KEYWORDS], ""
    if not options.extra_keys and is_live(value_term(subschema, options._replace(extra_keys=True))):
        advice = " without undeclared keys (see extra_keys)"
    elif reader.unique_at and not {"not", "if", "oneOf"}.isdisjoint(keywords):
        advice = f" (uniqueItems, as at {reader.unique_at[0]}, cannot be enforced under a negation)"
    return f"no value meets {', '.join(keywords)} at {place}{advice}"
