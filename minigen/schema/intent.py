"""What a schema's author means where the standard reads it otherwise. `extra_keys=True` asks for none of this."""

import re
from typing import Any, NamedTuple

from minigen.core.errors import ConstraintError
from minigen.core.load import Json
from minigen.schema.formats import FORMATS

KEYWORDS_ABOUT = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems contains uniqueItems minItems maxItems unevaluatedItems",
    "object": "properties patternProperties additionalProperties unevaluatedProperties propertyNames required "
    "minProperties maxProperties dependencies dependentRequired dependentSchemas",
}
KIND_OF = {keyword: kind for kind, keywords in KEYWORDS_ABOUT.items() for keyword in keywords.split()}

WRAPPERS = {
    "json_schema": "OpenAI's response_format",
    "schema": "OpenAI's json_schema wrapper",
    "function": "a tool's definition",
    "parameters": "a function's definition",
    "input_schema": "a tool's definition",
}
BRACKET_CLASS = re.compile(r"\\.|\[\^?((?:\\.|\[:\^?\w+:\]|[^]\\])*)\]", re.DOTALL)


class Intent(NamedTuple):
    """The types that a schema is meant for: those that it `stated`, or else those that its keywords speak of."""

    kinds: frozenset[str] = frozenset()
    stated: bool = False


NO_INTENT = Intent()


def spoken_of(schema: Json) -> Intent:
    keywords = [keyword for keyword in schema if keyword != "format" or schema["format"] in FORMATS]
    return Intent(frozenset(KIND_OF[keyword] for keyword in keywords if keyword in KIND_OF))


def of_all(*intents: Intent) -> Intent:
    if stated := [intent.kinds for intent in intents if intent.stated]:
        return Intent(frozenset.intersection(*stated), True)
    return Intent(frozenset().union(*[intent.kinds for intent in intents]))


def of_some(*intents: Intent) -> Intent:
    if NO_INTENT in intents:
        return NO_INTENT
    return Intent(frozenset().union(*[intent.kinds for intent in intents]), any(intent.stated for intent in intents))


def wrapper_key(schema: Any, keywords: set[str]) -> str | None:
    """Where the real schema is, if this is only an API's wrapper around one. As a schema, it would allow anything."""
    if not isinstance(schema, dict):
        return None
    used = keywords.intersection(schema)
    if used and (used != {"type"} or schema["type"] not in ("json_schema", "function")):
        return None
    return next((key for key in WRAPPERS if isinstance(schema.get(key), dict | bool)), None)


def refuse_foreign_syntax(pattern: str, is_rust: bool) -> None:
    """That is syntax to which other dialects give a meaning, and which ECMA-262 would quietly take as plain members."""
    foreign = r"\[:\^?\w+:\]|&&|--|~~|\[|^$" if is_rust else r"\[:\^?\w+:\]|&&"
    for found in BRACKET_CLASS.finditer(pattern):
        is_word_edge = is_rust and found[0] in (r"\<", r"\>")
        if is_word_edge or (found[1] is not None and re.search(foreign, re.sub(r"\\.", "_", found[1]))):
            raise ConstraintError(f"{found[0]!r:.40} means different things to different validators; spell it out")
