"""OpenAI's chat format: a request body in, replies and stream chunks out.

Every field is used, known to make no difference, or refused by name. A constraint never falls back to free text.
"""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from minigen.constraint.kinds import Constraint, from_json
from minigen.core.vocabulary import Vocabulary
from minigen.engine.request import Logprob, Request, Result
from minigen.errors import MinigenError, RequestError

Json = dict[str, Any]

PASSED_ON = ["temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_loops"]
PASSED_ON += ["repetition_penalty", "presence_penalty", "frequency_penalty"]
WITHOUT_EFFECT = ["model", "user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"]
WITHOUT_EFFECT += ["prompt_cache_key", "prompt_cache_retention"]
NEUTRAL = {"n": 1, "best_of": 1, "modalities": ["text"], "echo": False}
LABELS = ["name", "description", "strict"]  # what may stand beside a schema
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class BadField(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class Chat:
    """One chat completion: what was asked, and how to word the answer."""

    def __init__(self, body: Any, model: str, max_tokens: int, template_knows_tools: bool) -> None:
        fields = {name: value for name, value in _expect(body, dict, "the body").items() if value is not None}
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.streamed = _expect(fields.pop("stream", False), bool, "stream")
        self.streams_usage = bool(
            _expect(fields.pop("stream_options", {}), dict, "stream_options").get("include_usage")
        )
        self.tools = _tools(fields)
        messages = _messages(fields.pop("messages", None), template_knows_tools)
        if self.tools and not template_knows_tools:
            messages = _with_tools_described(messages, self.tools)
        options = {name: fields.pop(name) for name in PASSED_ON if name in fields}
        if options.get("top_k") == -1:  # vLLM's way to say "off"
            options["top_k"] = 0
        self.request = Request(
            messages,
            constraint=_constraint(fields, self.tools),
            max_tokens=fields.pop("max_completion_tokens", fields.pop("max_tokens", max_tokens)),
            logit_bias=_logit_bias(fields.pop("logit_bias", {})),
            logprobs=_logprobs(fields),
            **options,
        )
        for name, value in fields.items():
            if name not in WITHOUT_EFFECT and value != NEUTRAL.get(name):
                raise BadField(name, f"is supported only as {NEUTRAL[name]}" if name in NEUTRAL else "is not supported")

    def reply(self, result: Result, vocabulary: Vocabulary) -> Json:
        message: Json = {"role": "assistant", "content": None if self.tools else result.text, "refusal": None}
        if self.tools:
            message["tool_calls"] = [self.tool_call(result)]
        choice = {"index": 0, "message": message, "logprobs": logprobs(result.logprobs, vocabulary)}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice | self.ending(result)],
            "usage": usage(result),
        }

    def chunk(self, delta: Json, **choice: Any) -> Json:
        return self.frame([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | choice])

    def frame(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def ending(self, result: Result) -> Json:
        """A cut loop is a "stop": the client's `parse` raises on "length", and the caller would get nothing."""
        reason = "length" if result.finish_reason == "length" else "tool_calls" if self.tools else "stop"
        return {"finish_reason": reason, "minigen_finish_reason": result.finish_reason}

    def tool_call(self, result: Result) -> Json:
        if len(self.tools) == 1:
            call = {"name": self.tools[0]["function"]["name"], "arguments": result.text}
        else:
            call = {
                "name": result.value["name"],
                "arguments": json.dumps(result.value["arguments"], ensure_ascii=False),
            }
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call}


def usage(result: Result) -> Json:
    return {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": len(result.tokens),
        "total_tokens": result.prompt_tokens + len(result.tokens),
        "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
    }


def logprobs(entries: Sequence[Logprob] | None, vocabulary: Vocabulary) -> Json | None:
    def describe(token: int, logprob: float) -> Json:
        text = vocabulary.tokens[token] if token < len(vocabulary) else b""
        return {"token": text.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(text)}

    if entries is None:
        return None
    content = [
        describe(token, value) | {"top_logprobs": [describe(*pair) for pair in top]} for token, value, top in entries
    ]
    return {"content": content, "refusal": None}


def _expect(value: Any, kind: type, field: str) -> Any:
    if not isinstance(value, kind):
        names = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
        raise BadField(field, f"must be {names[kind]}")
    return value


def _expect_only(value: Any, names: list[str], field: str) -> Json:
    """An object with no other members. A schema in the wrong place would otherwise go unenforced."""
    for name, member in _expect(value, dict, field).items():
        if name not in names and member is not None:
            raise BadField(f"{field}.{name}", f"is not supported; here {field} takes {', '.join(names)}")
    return value


def _messages(messages: Any, template_knows_tools: bool) -> list[Json]:
    converted = []
    for index, message in enumerate(_expect(messages, list, "messages")):
        field = f"messages[{index}]"
        role, content = _expect(message, dict, field).get("role"), message.get("content")
        if not isinstance(role, str) or role not in ROLES:
            raise BadField(f"{field}.role", f"must be one of {', '.join(ROLES)}")
        if isinstance(content, list):
            if any(_expect(part, dict, f"{field}.content").get("type") != "text" for part in content):
                raise BadField(f"{field}.content", "may hold only parts of type text")
            content = "\n".join(_expect(part.get("text"), str, f"{field}.content.text") for part in content)
        message = message | {
            "role": ROLES[role],
            "content": _expect("" if content is None else content, str, f"{field}.content"),
        }
        calls = [
            _past_call(call, field)
            for call in _expect(message.pop("tool_calls", None) or [], list, f"{field}.tool_calls")
        ]
        if calls and template_knows_tools:
            message["tool_calls"] = calls
        else:
            message["content"] += "\n".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
        converted.append(message)
    if not converted:
        raise BadField("messages", "is empty")
    return converted


def _past_call(call: Any, field: str) -> Json:
    """Templates take a call's arguments as an object; the wire has them as JSON text."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (KeyError, TypeError, ValueError):
        raise BadField(f"{field}.tool_calls", "must hold functions whose arguments are JSON text") from None


def _tools(fields: Json) -> list[Json]:
    """The tools of which one must be called."""
    tools = _expect(fields.pop("tools", []), list, "tools")
    choice = fields.pop("tool_choice", "auto" if tools else "none")
    for tool in tools:
        if _expect(tool, dict, "tools").get("type") != "function":
            raise BadField("tools", "may hold only tools of type function")
        function = _expect_only(tool.get("function"), [*LABELS, "parameters"], "tools.function")
        _expect(function.get("name"), str, "tools.function.name")
    if isinstance(choice, dict) and choice.get("type") == "function":
        name = _expect(choice.get("function"), dict, "tool_choice.function").get("name")
        tools = [tool for tool in tools if tool["function"]["name"] == name][:1]
    elif choice not in ("required", "none"):
        raise BadField(
            "tool_choice", 'must be "required", "none" or a named function; "auto", the default, is not supported'
        )
    if choice != "none" and not tools:
        raise BadField("tool_choice", "asks for a function that is not in tools")
    return [] if choice == "none" else tools


def _with_tools_described(messages: list[Json], tools: list[Json]) -> list[Json]:
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    form = "this function's arguments" if len(tools) == 1 else "the name and arguments of one of these functions"
    note = f"Answer in JSON with {form}: {functions}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{note}"}, *messages[1:]]
    return [{"role": "system", "content": note}, *messages]


def _constraint(fields: Json, tools: list[Json]) -> Constraint | None:
    asked = {f"guided_{kind}": (kind, fields.pop(f"guided_{kind}", None)) for kind in ("json", "regex", "choice")}
    for kind, value in _expect(fields.pop("structured_outputs", {}), dict, "structured_outputs").items():
        asked[f"structured_outputs.{kind}"] = (
            ("json", {"type": "object"} if value else None) if kind == "json_object" else (kind, value)
        )
    asked["response_format"] = "json", _response_schema(fields.pop("response_format", {"type": "text"}))
    asked["tools"] = "json", _call_schema([tool["function"] for tool in tools]) if tools else None
    given = {field: entry for field, entry in asked.items() if entry[1] is not None}
    if unknown := [field for field, (kind, _) in given.items() if kind not in ("json", "regex", "choice")]:
        raise BadField(unknown[0], "is not supported")
    if len(given) > 1:
        raise BadField(" and ".join(given), "cannot be combined")
    for field, (kind, value) in given.items():
        try:
            return from_json(kind, json.dumps(value))
        except MinigenError as error:
            problem = str(error)
            for index, tool in enumerate(tools if len(tools) > 1 else ()):  # the caller never saw `_call_schema`
                problem = problem.replace(f"#/anyOf/{index}/properties/arguments", f"{tool['function']['name']}#")
            raise BadField(field, f"cannot be enforced: {problem}") from None
    return None


def _response_schema(response_format: Any) -> Any:
    kind = _expect(response_format, dict, "response_format").get("type")
    if kind not in ("text", "json_object", "json_schema"):
        raise BadField("response_format.type", "must be text, json_object or json_schema")
    _expect_only(response_format, ["type", "json_schema"] if kind == "json_schema" else ["type"], "response_format")
    if kind == "json_schema":
        wrapper = _expect_only(response_format.get("json_schema"), [*LABELS, "schema"], "response_format.json_schema")
        return {"type": "object"} if wrapper.get("schema") is None else wrapper["schema"]
    return None if kind == "text" else {"type": "object"}


def _call_schema(functions: list[Json]) -> Json:
    calls = []
    for index, function in enumerate(functions):
        parameters = _expect(function.get("parameters") or {"properties": {}}, dict, "tools.function.parameters")
        if len(functions) == 1:
            return {"type": "object"} | parameters
        # An $id makes the function's own "#/..." references resolve inside it.
        arguments = {"type": "object", "$id": f"function-{index}"} | parameters
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    return {"anyOf": calls}


def _logit_bias(bias: Any) -> dict[int, float]:
    try:
        return {int(token): amount for token, amount in _expect(bias, dict, "logit_bias").items()}
    except ValueError:
        raise BadField("logit_bias", "must have token ids as its keys") from None


def _logprobs(fields: Json) -> int | None:
    wanted, top = _expect(fields.pop("logprobs", False), bool, "logprobs"), fields.pop("top_logprobs", 0)
    if type(top) is not int or not 0 <= top <= 20 or (top and not wanted):
        raise BadField("top_logprobs", "must be from 0 to 20, and needs logprobs to be true")
    return top if wanted else None
