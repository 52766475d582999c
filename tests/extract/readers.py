"""A scripted model that answers from the chunk of text in its prompt, and checks that hold for every result."""

import functools
import json
import re

import jsonschema

from minigen.extract.questions import OPENING
from tests.scripted import scripted

STRING = {"type": "string"}
MAYBE = {"type": ["string", "null"]}


def record(optional=(), **fields):
    return {"type": "object", "properties": fields, "required": [key for key in fields if key not in optional]}


def listing(item, **keywords):
    return {"type": "array", "items": item, **keywords}


def reading(folder, answer, **options):
    """`answer(chunk)` gives values by key, and the model writes those that the schema in its prompt asks for.

    If it gives anything but a dict, the model writes that. `engine.prompts` collects the prompts.
    """

    @functools.cache
    def wish(prompt):
        engine.prompts.append(prompt)
        shown = json.loads(re.search(r"fits this schema:\n(.*)", prompt)[1])
        chunk = prompt.rpartition("user: ")[2].rpartition("\n\n")[0].removeprefix(OPENING).removeprefix("Text:\n")
        value = answer(chunk)
        if isinstance(value, dict) and "properties" in shown:
            value = {key: value.get(key) for key in shown["properties"]}
        return json.dumps(value, ensure_ascii=False).encode()

    def script(text):
        prompt, _, written = text.rpartition(b"\nassistant:")
        wanted = wish(prompt.decode())
        return [wanted[len(written) :], b'"'] if wanted.startswith(written) else [b'"', b"}", b"]"]

    engine = scripted(folder, script, **options)
    engine.prompts = []
    scores = engine._batch.launch.scores
    engine._batch.launch.scores = lambda context: [10 * score for score in scores(context)]  # so that it is sure
    return engine


def scalars(value, pointer=""):
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from scalars(inner, f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}")
    else:
        yield pointer, value


def strings(value):
    return [(pointer, each) for pointer, each in scalars(value) if isinstance(each, str)]


def checked(engine, text, schema, **options):
    result = engine.extract(text, schema, **options)
    assert result.error is None, result.error
    jsonschema.validate(result.value, schema)
    assert json.loads(result.text) == result.value
    quotes = {pointer: text[start:end] for pointer, (start, end) in result.spans.items()}
    for pointer, value in strings(result.value):
        assert quotes.get(pointer, value) == value or re.fullmatch(r"\d{4}-\d\d-\d\d", value)
    return result
