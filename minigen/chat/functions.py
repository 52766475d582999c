"""A typed Python function as a tool, described by its name, its signature and its docstring."""

import dataclasses
import functools
import inspect
import json
import logging
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any

from minigen.constraint import JsonSchema
from minigen.core.errors import ConstraintError, RequestError
from minigen.core.load import Json

# Where a docstring's description ends, in Google's style, in Sphinx's and in NumPy's.
SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns?|Raises|Examples?):\s*$|:(?:param|type|returns?|rtype|raises?)\b|\w+\n-{3,})",
    re.MULTILINE,
)
# How those styles start the words on one argument. They go on in the lines that are indented further.
ENTRIES = [
    r"^( *):param (?:[^:\n]* )?{name}:",
    r"^()(?:\w+, )*{name}(?:, \w+)*(?: :.*)?(?=\n )",
    r"^( *){name}(?: \(.*?\))?:",
]


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            import pydantic
        except ImportError:
            raise RequestError("to use a function as a tool, run: pip install pydantic") from None
        named: Any = function
        self.function, bound = function, set[str]()
        while isinstance(named, functools.partial):
            named, bound = named.func, bound | named.keywords.keys()
        self.name = getattr(function, "__name__", getattr(named, "__name__", type(named).__name__))
        if not self.name.isidentifier():
            raise RequestError(f"the tool {self.name} needs a name; define it with def")
        try:
            self.signature = inspect.signature(_plain(function))
        except ValueError as error:
            raise RequestError(f"the tool {self.name!r} has no signature: {error}") from None
        docstring = _words_of(function, named)
        # A section ends at a blank line, unless an indented one follows.
        paragraphs = [SECTION.split(each)[0].strip() for each in re.split(r"\n\s*\n(?=\S)", docstring)]
        sections = docstring[len(SECTION.split(docstring)[0]) :]

        # A class with fields is its own arguments, with its own defaults and descriptions.
        has_fields = dataclasses.is_dataclass(function) or hasattr(function, "__pydantic_validator__")
        self._is_record = isinstance(function, type) and has_fields
        fields: dict[str, Any] = {}
        for name, parameter in self.signature.parameters.items():
            if name not in bound and not self._is_record:  # what a partial has bound is not the model's to set
                # The fields have aliases, since an argument may have a name that Pydantic uses itself.
                field = pydantic.Field(alias=name, **_described(name, sections))
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"of_{name}"] = Annotated[self._type_of(parameter, inspect.unwrap(named)), field], default
        self._arguments: Any = JsonSchema(function if self._is_record else pydantic.create_model(self.name, **fields))
        parameters: Any = _untitled(self._arguments._schema) | {"additionalProperties": False}
        if "properties" not in parameters:
            raise RequestError(f"the tool {self.name!r} is no plain record of fields; wrap it in a function")
        parameters["properties"] = {name: _untitled(schema) for name, schema in parameters["properties"].items()}
        parameters.pop("description", None)
        spec = {"name": self.name, "description": "\n\n".join(filter(None, paragraphs)), "parameters": parameters}
        self.spec = {"type": "function", "function": spec}

    def _type_of(self, parameter: inspect.Parameter, owner: Any) -> Any:
        problem = f"the argument {parameter.name!r} of the tool {self.name!r}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise RequestError(f"{problem} stands for any number of them; name each one")
        if parameter.annotation is parameter.empty:
            raise RequestError(f"{problem} needs a type annotation")
        try:  # an annotation may be a string, which names something in the function's module
            holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
            kind = typing.get_type_hints(
                holder, getattr(owner, "__globals__", None) or _names_around(owner), {}, include_extras=True
            )["it"]
            JsonSchema(Annotated[kind, None])
        except (ConstraintError, NameError, TypeError, SyntaxError) as error:
            raise RequestError(f"{problem} cannot be described: {str(error).splitlines()[0]}") from None
        return kind

    def run(self, arguments: Json) -> str:
        """What the model is told of a call: the value that it gave, or its exception."""
        import pydantic_core

        try:
            parsed = self._arguments._parse(json.dumps(arguments))
            value = parsed if self._is_record else self._call(parsed, arguments)
            return value if isinstance(value, str) else pydantic_core.to_json(value, fallback=_as_data).decode()
        except Exception as error:
            logging.getLogger("minigen").warning("the tool %r failed, and the model is told", self.name, exc_info=True)
            return f"{type(error).__name__}: {error}"

    def _call(self, parsed: Any, arguments: Json) -> Any:
        import pydantic

        values = {field.removeprefix("of_"): value for field, value in parsed}
        for name in values.keys() - arguments.keys():  # Pydantic would pass a copy of the function's own default
            if not isinstance(default := self.signature.parameters[name].default, pydantic.fields.FieldInfo):
                values[name] = default
        by_place = [name for name, each in self.signature.parameters.items() if each.kind is each.POSITIONAL_ONLY]
        return self.function(*[values.pop(name) for name in by_place], **values)


def _plain(function: Any) -> Any:
    """Without what `update_wrapper` adds to a partial, which would bring the bound arguments back."""
    if not isinstance(function, functools.partial):
        return function
    return functools.partial(_plain(function.func), *function.args, **function.keywords)


def _words_of(function: Any, named: Any) -> str:
    """The docstrings that its author wrote for it, and none from `partial`, `BaseModel` or `dataclass`."""
    if inspect.isroutine(named):
        texts = [inspect.getdoc(named)]
    elif isinstance(named, type):
        texts = [None if (named.__doc__ or "").startswith(f"{named.__name__}(") else named.__doc__]
    else:
        texts = [named.__doc__, type(named).__call__.__doc__]
    own = getattr(function, "__dict__", {}).get("__doc__") if isinstance(function, functools.partial) else None
    return "\n\n".join(map(inspect.cleandoc, filter(None, [own] if own else texts)))


def _as_data(value: Any) -> Any:
    """For a value that has no JSON form of its own."""
    if hasattr(value, "keys"):  # such as a row from a database
        return dict(value)
    if hasattr(value, "tolist"):  # an array, whose text would leave its middle out
        return value.tolist()
    if re.search(r" at 0x[0-9a-f]+", str(value)):
        raise TypeError(f"the tool returned a {type(value).__name__}, which has neither a JSON form nor a text")
    return str(value)


def _described(name: str, sections: str) -> Json:
    for entry in ENTRIES:
        if found := re.search(entry.format(name=name) + r"(.*(?:\n\1 +.*)*)", sections, re.MULTILINE):
            return {"description": " ".join(found[2].split())}
    return {}


def _names_around(owner: Any) -> dict[str, Any]:
    return getattr(inspect.getmodule(owner), "__dict__", {})


def _untitled(schema: Json) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword != "title"}
