"""Show a model its schema. A mask only forbids: the model learns what a field means from the prompt alone."""

import json
from typing import Any

from minigen.constraint import JsonSchema
from minigen.core.load import Json
from minigen.schema import classes


def described(schema: Any) -> str:
    """The words that show a schema, which is a `JsonSchema` or plain JSON."""
    plain = schema._schema if isinstance(schema, JsonSchema) else schema
    return f"Answer in JSON that fits this schema:\n{json.dumps(classes.shown(plain), ensure_ascii=False)}"


def with_note(messages: list[Json], note: str) -> list[Json]:
    """The messages with a note at the end of the system message, where a cached prefix covers it."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": note}, *messages]
    return [first | {"content": "\n\n".join(filter(None, [first["content"], note]))}, *rest]
