"""`engine.act`: generate, run the calls, tell the model what they gave, and go on until it answers without one."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from minigen.chat.functions import FunctionTool
from minigen.chat.messages import checked_tools, with_system
from minigen.core.errors import MinigenError, RequestError
from minigen.core.load import Json
from minigen.engine.request import Prompt, Request, Result, Tool, call_as_json, check_number


def act(
    generate: Callable[..., Result[Any]],
    prompt: Prompt,
    tools: Sequence[Tool],
    max_rounds: int,
    options: dict[str, Any],
) -> Result[Any]:
    check_number("max_rounds", max_rounds, int, 1, 2**63)
    request = Request(prompt, tools=checked_tools(tools), **options)
    functions = {each.name: each for each in map(FunctionTool, filter(callable, tools))}
    for name, tool in functions.items():
        if any(map(_is_async, [tool.function, inspect.unwrap(tool.function), type(tool.function).__call__])):
            raise RequestError(f"act runs plain functions, but {name!r} is async")
    history = _conversation(request)
    options = options | {"tools": request.tools, "constraint": request.constraint, "system": None}

    result = generate(history, **options)
    for _ in range(max_rounds - 1):
        # A call that the budget or a loop cut shaped has another reason. A tool that is a dict is the caller's to run.
        if result.finish_reason != "tool_calls" or any(call.name not in functions for call in result.tool_calls):
            break
        history.append(result.message)
        for call in result.tool_calls:
            history.append(
                {"role": "tool", "tool_call_id": call.id, "content": functions[call.name].run(call.arguments)}
            )
        try:
            result = generate(history, **options | {"tool_choice": "auto"})  # or a required call would never end
        except MinigenError as error:  # such as a full context; the calls have had their effects, so keep their record
            return Result("", None, [], "error", str(error), history=history)
    return replace(result, history=[*history, result.message])


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _conversation(request: Request) -> list[Json]:
    """The prompt, as messages of plain JSON types."""
    messages: Any = [{"role": "user", "content": request.prompt}] if isinstance(request.prompt, str) else request.prompt
    if not isinstance(messages[0], dict) or request.raw or request.continue_final_message:
        raise RequestError("act needs a prompt of text or messages, without raw or continue_final_message")
    for message in messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call_as_json(call["id"], **call["function"]) for call in calls]
    return json.loads(json.dumps(with_system(list(messages), request.system), default=str))
