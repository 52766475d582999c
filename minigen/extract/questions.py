"""What the model is asked. A short text is one question. In a long one, each list is a question of its own, since it
needs small chunks, and all the other fields together are one.

The wordings and the sizes were chosen by measurement on Granite 4.0 350M.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from minigen.chat.schemas import described
from minigen.core.load import Json
from minigen.extract.nodes import Node
from minigen.extract.shapes import Shape
from minigen.schema.document import pointer_step

# The most characters in a chunk. A small model lists only a few items at once, but a single field needs context.
SHORT_TEXT, ITEMS_CHUNK, FIELDS_CHUNK = 2000, 1200, 8000
RESULTS = "results"
VAGUE_NAMES = {RESULTS, "items", "values", "list", "data", "answers"}
NOT_SHOWN = {"title", "x-quote", "minItems", "required"}
FIELDS_TASK = "Extract the fields from the text."
OPENING = "Extract the fields from this text as JSON. Use null for anything that the text does not state.\n\n"
NULL = {"type": "null"}


class Example(NamedTuple):
    text: str
    value: Any  # of the question's node
    task: str = ""  # if it is not the question's own


class Question(NamedTuple):
    node: Node  # where the answers go
    pointer: str  # of that node
    key: str | None  # the model answers with an object that has this one key, or else with the value itself
    task: str
    size: int
    examples: tuple[Example, ...] = ()
    skips_lists: bool = False
    note: str = ""  # for the system message
    opening: str = ""  # before the text, which the task follows

    def messages(self, text: str) -> list[Json]:
        shape = self.node.shape
        shown = self.wrapped(_shown(shape, self.skips_lists))
        if '"$ref"' in json.dumps(shown):
            shown |= shape.preamble
        opening = self.opening + "Text:\n" if self.examples else self.opening
        messages = [{"role": "system", "content": described(shown) + self.note}]
        for example in self.examples:
            answer = _asked_part(shape, example.value, self.skips_lists)
            messages += _exchange(f"{opening}{example.text}\n\n{example.task or self.task}", self.key, answer)
        return [*messages, {"role": "user", "content": f"{opening}{text}\n\n{self.task}"}]

    def wrapped(self, schema: Json) -> Json:
        return object_with(self.key, schema) if self.key else schema


class Query(NamedTuple):
    """A question on a few words. The model answers with an object that has one key."""

    key: str
    task: str
    examples: Json  # answers, by their words

    def messages(self, text: str) -> list[Json]:
        shown = {"type": "object", "properties": {self.key: {"type": "number" if self.key == "number" else "string"}}}
        messages = [{"role": "system", "content": described(shown)}]
        for words, answer in self.examples.items():
            messages += _exchange(f"{words}\n\n{self.task}", self.key, answer)
        return [*messages, {"role": "user", "content": f"{text}\n\n{self.task}"}]


def _exchange(asked: str, key: str | None, answer: Any) -> list[Json]:
    written = json.dumps({key: answer} if key else answer, ensure_ascii=False)
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": written}]


def object_with(key: str, schema: Json) -> Json:
    return {"type": "object", "properties": {key: schema}, "required": [key]}


def blank(shape: Shape, length: int) -> Node:
    """The value before anything is found."""
    if shape.is_record:
        return Node(shape, {key: blank(field, length) for key, field in shape.fields.items()}, (0, length))
    return Node(shape, [] if shape.is_list else None, (0, length))


def first_questions(whole: Question, lists: list[Question], length: int) -> list[Question]:
    """`whole` asks for all of the value."""
    if whole.node.shape.is_list or (lists and length > min(whole.size, SHORT_TEXT)):
        return [whole._replace(skips_lists=True), *lists] if _has_single_fields(whole.node.shape) else lists
    # Told its task only after a table, the model takes the wrong columns. Elsewhere the opening makes it give up early.
    has_table = not all(each.node.shape.item.is_only_quote for each in lists)
    return [whole._replace(opening=OPENING) if has_table and whole.task == FIELDS_TASK else whole]


def list_questions(about: Question, name: str = "", descriptions: tuple[str, ...] = ()) -> Iterator[Question]:
    """One for each list that is not inside another. `about` has the caller's instructions as its task."""
    node = about.node
    if description := node.shape.keywords.get("description"):
        descriptions += (str(description),)
    if node.shape.is_list:
        name = name or RESULTS
        is_said = name in VAGUE_NAMES and (about.task or descriptions)
        sentences = [about.task, None if is_said else listing(name.replace("_", " ")), *descriptions]
        yield about._replace(key=name, task="\n".join(filter(None, sentences)))
    for key, field in node.value.items() if node.shape.is_record else ():
        examples = tuple(Example(each.text, (each.value or {}).get(key)) for each in about.examples)
        inner = about._replace(node=field, pointer=about.pointer + pointer_step(key), examples=examples)
        yield from list_questions(inner, f"{name}_{key}" if name else key, descriptions)


def listing(name: str) -> str:
    return f"List all the {name} named in the text."


def allowed(shape: Shape, skips_lists: bool, is_partial: bool) -> Json:
    """The schema of one chunk's answer. It lets the model say "none", which a mask would turn into an invention.

    If `is_partial`, the chunk may lack even a label or a list that the whole text must have. In a list, "none"
    is the closing bracket: offered null as an item, a model may write nothing else.
    """
    if shape.is_list:
        return {"type": "array", "items": allowed(shape.item, skips_lists=False, is_partial=False)}
    if shape.is_record:
        fields = {}
        for key, field in _asked_fields(shape, skips_lists).items():
            fields[key] = allowed(field, skips_lists, is_partial)
            if is_partial or shape.may_lack(key) or field.is_only_quote or field.kinds:
                fields[key] = {"anyOf": [fields[key], NULL]}
        required = list(filter(shape.requires, fields))
        return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}
    if shape.kinds:  # the model may copy the words, or write their value
        types = ["string", "number"] if "number" in shape.kinds else ["string"]
        return {"type": [*types, "null"] if shape.is_nullable else types}
    if shape.is_only_quote:
        return {"anyOf": [shape.source, {"type": "number"}]}  # models write 4 where the quote is "4"
    return {"allOf": [shape.source]}


def _shown(shape: Shape, skips_lists: bool) -> Json:
    """The schema without references, and without what would mislead about one chunk."""
    shown = {keyword: value for keyword, value in shape.keywords.items() if keyword not in NOT_SHOWN}
    if shape.is_list:
        shown["items"] = _shown(shape.item, False)
    if shape.is_record:
        fields = _asked_fields(shape, skips_lists)
        shown["properties"] = {key: _shown(field, skips_lists) for key, field in fields.items()}
    return shown


def _asked_part(shape: Shape, value: Any, skips_lists: bool) -> Any:
    """An example's value as the model should write it: with the fields that are asked for, in the schema's order."""
    if shape.is_list:
        return [_asked_part(shape.item, item, False) for item in value or ()]
    if shape.is_record and value:
        fields = _asked_fields(shape, skips_lists)
        return {key: _asked_part(field, value[key], skips_lists) for key, field in fields.items() if key in value}
    return value


def _asked_fields(shape: Shape, skips_lists: bool) -> dict[str, Shape]:
    return {key: field for key, field in shape.fields.items() if not skips_lists or _has_single_fields(field)}


def _has_single_fields(shape: Shape) -> bool:
    return any(map(_has_single_fields, shape.fields.values())) if shape.is_record else not shape.is_list
