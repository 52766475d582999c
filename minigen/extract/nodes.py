"""An answer as a tree, in which each value remembers its chunk of the text and where it stands there."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from minigen.extract.chunks import Span, overlap
from minigen.extract.mentions import Kinds, Phrase
from minigen.extract.shapes import Shape
from minigen.schema.document import pointer_step


class Number(str):
    """A number as the model wrote it. A float would round it, and might write it in a form that the schema lacks."""


@dataclass(eq=False)
class Node:
    shape: Shape
    value: Any  # a dict or a list of nodes, or else a scalar; None if nothing was found
    chunk: Span
    span: Span | None = None  # for an object, that of its most telling field
    likelihood: float = 1.0
    written: Any = None  # a scalar as the model wrote it
    problem: str = ""  # why it was dropped
    phrase: Phrase | None = None  # the words of a number, a date or a time
    meant: set[Any] = field(default_factory=set)  # if the model wrote their value and did not copy them

    def __post_init__(self) -> None:
        self.declared = self.shape  # which may become one branch of this

    @classmethod
    def of(cls, shape: Shape, value: Any, chunk: Span) -> "Node":
        node = cls(shape, value, chunk)
        if shape.branches and not shape.kinds:
            shape = node.shape = shape.narrowed(dumps(value))
        if isinstance(value, dict):
            node.value = {key: cls.of(shape.at(key), value[key], chunk) for key in value}
        elif isinstance(value, list):
            node.value = [cls.of(shape.at(at), item, chunk) for at, item in enumerate(value)]
        else:
            node.written = json.loads(dumps(value))
            if isinstance(value, Number) and shape.is_a("string"):
                node.value = str(value)
        return node

    @property
    def children(self) -> dict[Any, "Node"]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    @property
    def place(self) -> Span:
        return self.span or self.chunk

    @property
    def is_quote(self) -> bool:
        return type(self.value) is str and self.shape.is_quote

    @property
    def kinds(self) -> Kinds:
        """Those of a value that code converts. A number is one, wherever the schema allows it."""
        if isinstance(self.value, Number) and not self.shape.is_judgement:
            return ("number",)
        return self.shape.kinds if isinstance(self.value, str) else ()

    @property
    def is_empty(self) -> bool:
        return all(leaf.value is None for _, leaf in self.leaves())

    @property
    def is_in_text(self) -> bool:
        return any(leaf.span for _, leaf in self.leaves())

    @property
    def is_made_up(self) -> bool:
        """Whether a quote was not found, and nothing but labels and numbers was. Many texts have those by chance."""
        leaves = [leaf for _, leaf in self.leaves()]
        if any(leaf.span and (leaf.is_quote or leaf.kinds not in [(), ("number",)]) for leaf in leaves):
            return False
        lacks_a_quote = any(leaf.problem and leaf.shape.is_quote for leaf in leaves)
        return self.is_empty or (lacks_a_quote and not self.fits)

    @property
    def fits(self) -> bool:
        return self.declared.fits(self.json())

    def drop(self, problem: str) -> None:
        for _, leaf in list(self.leaves()):
            leaf.value, leaf.span, leaf.phrase, leaf.problem = None, None, None, leaf.problem or problem
        self.value = None

    def meets(self, other: "Node") -> bool:
        return bool(self.span and other.span and overlap(self.span, other.span))

    def leaves(self, pointer: str = "", in_lists: bool = True) -> Iterator[tuple[str, "Node"]]:
        """Every scalar with its JSON pointer, in the order of the JSON."""
        if not isinstance(self.value, dict | list):
            yield pointer, self
        elif in_lists or isinstance(self.value, dict):
            for step, child in self.children.items():
                yield from child.leaves(pointer + pointer_step(step), in_lists)

    def plain(self) -> Any:
        """What is missing becomes null where it may be, and is left out elsewhere."""
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {
                key: each.plain()
                for key, each in self.value.items()
                if each.value is not None or each.declared.is_nullable
            }
        return self.value

    def json(self) -> str:
        return dumps(self.plain())


def loads(text: str) -> Any:
    return json.loads(text, parse_int=Number, parse_float=Number)


def dumps(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{dumps(key)}:{dumps(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dumps, value)) + "]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
