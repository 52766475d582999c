"""Messages and tools as callers send them: checked, copied, and brought into the form that templates expect."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from minigen.chat.functions import FunctionTool
from minigen.constraint.sizes import too_large
from minigen.core.errors import RequestError
from minigen.core.load import Json

MAX_TOOLS = 512
MAX_DEPTH = 100  # of the JSON in a prompt, which templates walk by recursion


def check_size(value: Any, place: str) -> None:
    if problem := too_large(value, MAX_DEPTH):
        raise RequestError(f"{place} {problem}")


def checked_message(message: Any, place: str) -> Json:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{place} must be a message with a role, or else all entries token ids")
    check_size({**message, "content": None}, place)  # only the context limits its text
    message = copy.deepcopy({key: value for key, value in message.items() if value is not None})
    if message["role"] == "developer":
        message["role"] = "system"
    if message["role"] in ("assistant", "tool"):
        message.setdefault("content", "")
    if not isinstance(message.get("content"), str):
        raise RequestError(f"{place} needs a string as its content; for images, use mlx-vlm")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message.pop("reasoning"))
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{place}.tool_calls must be a list")
    if calls:
        message["tool_calls"] = [_checked_call(call, f"{place}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _checked_call(call: Any, place: str) -> Json:
    """Templates take a call's arguments as an object. The wire has them as JSON text."""
    if hasattr(call, "_asdict"):  # a ToolCall from a result
        call = call._asdict()
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{place} needs a function with a name")
    arguments = function.get("arguments")
    try:
        arguments = json.loads((arguments.strip() or "null") if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"the arguments of {place} are not JSON: {error}") from None
    check_size(arguments, place)
    checked = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": checked}


def with_system(messages: list[Json], system: str | None) -> list[Json]:
    """A conversation's own system message follows this one, unless it starts with it, as a saved history does."""
    first, *rest = messages
    if system is None or (first["role"] == "system" and f"{first['content']}\n\n".startswith(f"{system}\n\n")):
        return messages
    if first["role"] == "system":
        return [first | {"content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]


def checked_tools(tools: Any) -> tuple[Json, ...]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools")
    checked: dict[str, Json] = {}
    for index, tool in enumerate(tools):
        tool = FunctionTool(tool).spec if callable(tool) else tool
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise RequestError(f'tools[{index}] must be a function, or {{"type": "function", "function": {{...}}}}')
        check_size(function, f"tools[{index}]")
        try:
            function = json.loads(json.dumps({key: value for key, value in function.items() if value is not None}))
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"tools[{index}] is not JSON: {error}") from None
        if unknown := function.keys() - {"name", "description", "parameters", "strict", "return"}:
            raise RequestError(f"tools[{index}].function.{min(unknown)} is not supported; a schema goes in parameters")
        name = function.get("name")
        if not isinstance(name, str) or not name.isprintable() or not name or set(name) & set('"\\'):
            raise RequestError(f"tools[{index}] needs a printable name without quotes or backslashes, not {name!r:.40}")
        if name in checked:
            raise RequestError(f"tools has two functions named {name!r}")
        if not isinstance(function.get("parameters", {}), dict):
            raise RequestError(f"the parameters of the tool {name!r} must be a JSON Schema object")
        checked[name] = {"type": "function", "function": function}
    return tuple(checked.values())


def offered_tools(tools: Sequence[Json], choice: Any) -> list[Json]:
    """The tools that may be called under a `tool_choice`."""
    if choice in ("auto", "none"):
        return list(tools) if choice == "auto" else []
    if isinstance(choice, Mapping) and isinstance(choice.get("function"), Mapping):
        tools = [tool for tool in tools if tool["function"]["name"] == choice["function"].get("name")]
    elif choice != "required":
        raise RequestError(f'tool_choice must be "auto", "required", "none" or a named function, not {choice!r:.60}')
    if not tools:
        raise RequestError("tool_choice asks for a function that is not in tools")
    return list(tools)


def arguments_schema(tool: Json) -> Json:
    """Arguments are an object, and an empty one for a tool that names no parameters."""
    schema = _without_nulls(tool["function"].get("parameters", {}))
    says_nothing = {"type", "title", "description", "$schema"}.issuperset(key for key in schema if schema[key])
    closed = {"additionalProperties": False} if says_nothing else {}
    if schema.get("type", "object") != "object" and "object" not in str(schema["type"]):
        raise RequestError(f"the parameters of the tool {tool['function']['name']!r} must have the type object")
    return closed | schema | {"type": "object"}


def _without_nulls(schema: Any) -> Any:
    """Clients that serialise structs send `"required": null` for a keyword that they mean to leave out."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key == "const"}
    return {key: value if key in ("const", "enum") else _without_nulls(value) for key, value in kept.items()}
