"""From the fields that OpenAI's routes share to the options of a `Request`.

Every field is used, known to make no difference, or refused by name. A constraint never falls back to free text.
"""

import json
from typing import Any

from minigen.constraint.recent import from_json
from minigen.core.errors import MinigenError, RequestError
from minigen.core.load import Json

PASSED_ON = ["temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_loops", "show_schema"]
PASSED_ON += ["repetition_penalty", "presence_penalty", "frequency_penalty", "special_tokens"]
PASSED_ON += ["thinking", "thinking_tokens", "template_options", "continue_final_message", "system"]
RENAMED = {"thinking_token_budget": "thinking_tokens", "chat_template_kwargs": "template_options"}
RENAMED |= {"max_tokens": "max_tokens", "max_completion_tokens": "max_tokens", "max_output_tokens": "max_tokens"}
# How llama.cpp's and vLLM's clients say "not set".
NOT_SET = dict.fromkeys(["seed", "top_k", "max_tokens", "max_completion_tokens", "max_output_tokens"], -1)
NOT_SET |= {"thinking_token_budget": -1, "repetition_penalty": 0}
WITHOUT_EFFECT = ["model", "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"]
WITHOUT_EFFECT += ["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "storage_routing"]
WITHOUT_EFFECT += ["prediction", "max_tool_calls"]  # one is only for speed, and the other for hosted tools
NEUTRAL = {"n": 1, "best_of": 1, "modalities": ["text"], "echo": False, "verbosity": "medium", "background": False}
NEUTRAL |= {"truncation": "disabled", "suffix": "", "context": "auto", "mode": "standard", "context_management": []}
NEUTRAL |= {"defer_loading": False, "allowed_callers": ["direct"], "functions": [], "function_call": "none"}
# The share of max_tokens that a thought may take. Higher efforts leave it to the engine.
EFFORTS = {"none": None, "minimal": 0.1, "low": 0.25, "medium": 0.5, "high": None, "xhigh": None, "max": None}
CONSTRAINTS = ("json", "regex", "choice", "grammar")
MAX_ITEMS = 10_000  # messages in a conversation, or parts in a message
KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false", int: "an integer"}


class BadField(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class Fields:
    """A JSON object whose members are taken one by one, so that any that is left can be refused. Null is absence."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise BadField(path or "the body", "must be an object")
        self.path = path
        self.left = {name: member for name, member in value.items() if member is not None}

    def place(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def take(self, name: str, kind: type | None = None, default: Any = None) -> Any:
        if kind and name in self.left and type(self.left[name]) is not kind:
            raise BadField(self.place(name), f"must be {KINDS[kind]}")
        return self.left.pop(name, default)

    def need(self, name: str, kind: type | None = None) -> Any:
        if self.left.get(name, []) == []:
            raise BadField(self.place(name), "is missing or empty")
        return self.take(name, kind)

    def one_of(self, name: str, allowed: list[str], default: str | None = None) -> str:
        if (value := self.take(name, str, default)) not in allowed:
            raise BadField(self.place(name), f"must be {' or '.join(allowed)}, not {value!r:.40}")
        return value

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, default={}), self.place(name))

    def each(self, name: str) -> list["Fields"]:
        items = self.take(name, list, [])
        if len(items) > MAX_ITEMS:
            raise BadField(self.place(name), f"has {len(items)} items; the limit is {MAX_ITEMS}")
        return [Fields(item, f"{self.place(name)}[{index}]") for index, item in enumerate(items)]

    def refuse_rest(self, *without_effect: str) -> None:
        for name, value in self.left.items():
            if name not in without_effect and value != NEUTRAL.get(name):
                only = f"is supported only as {json.dumps(NEUTRAL.get(name))}"
                raise BadField(self.place(name), only if name in NEUTRAL else "is not supported")


def answer_options(fields: Fields, max_tokens: int) -> Json:
    """What every route takes: sampling, the budget, thinking, and minigen's own options."""
    fields.left = {name: value for name, value in fields.left.items() if value != NOT_SET.get(name)}
    options = {"max_tokens": max_tokens} | {name: fields.take(name) for name in PASSED_ON if name in fields.left}
    options |= {ours: fields.take(name) for name, ours in RENAMED.items() if name in fields.left}
    try:
        options["logit_bias"] = {int(token): amount for token, amount in fields.take("logit_bias", dict, {}).items()}
    except ValueError:
        raise BadField("logit_bias", "must have token ids as its keys") from None
    return options


def effort_options(fields: Fields, name: str, max_tokens: Any) -> Json:
    """The effort itself never reaches the template, as some raise on one that they do not know."""
    if name not in fields.left:
        return {}
    effort = fields.one_of(name, list(EFFORTS))
    if (share := EFFORTS[effort]) and isinstance(max_tokens, int):
        return {"thinking": True, "thinking_tokens": max(int(share * min(max_tokens, 2**53)), 1)}
    return {"thinking": effort != "none"}


def tool_options(fields: Fields, functions: list[Fields], choice: Any) -> Json:
    """Unlike in Python, `required` gives one call unless the request asks for more: most callers want one object."""
    specs = [{name: value for name, value in each.left.items() if value != NEUTRAL.get(name)} for each in functions]
    tools = [{"type": "function", "function": spec} for spec in specs]
    parallel = fields.take("parallel_tool_calls", bool, choice == "auto")
    return {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": parallel}


def constraint_options(fields: Fields, form: Fields, wrapper: Fields) -> Json:
    """`form` is the route's own format, with its schema in `wrapper`. The other names are vLLM's and llama.cpp's."""
    asked = {f"guided_{kind}": (kind, fields.take(f"guided_{kind}")) for kind in CONSTRAINTS}
    asked["grammar"] = "grammar", fields.take("grammar") or None
    structured = fields.inner("structured_outputs")
    asked |= {structured.place(kind): (kind, structured.take(kind)) for kind in CONSTRAINTS}
    asked["structured_outputs.json_object"] = "json", {"type": "object"} if structured.take("json_object") else None
    structured.refuse_rest()
    asked[form.path] = "json", _schema(form, wrapper)
    given = [field for field, (_, value) in asked.items() if value is not None]
    if len(given) > 1:
        raise BadField(" and ".join(given), "cannot be combined")
    if not given:
        return {}
    kind, value = asked[given[0]]
    try:
        return {"constraint": from_json(kind, json.dumps(value))}
    except MinigenError as error:
        raise BadField(given[0], f"cannot be enforced: {error}") from None


def _schema(form: Fields, wrapper: Fields) -> Any:
    kind = form.one_of("type", ["text", "json_object", "json_schema"]) if form.left or wrapper.left else "text"
    schema: Any = None if kind == "text" else {"type": "object"}
    if kind == "json_schema":
        schema, description = wrapper.take("schema", default=schema), wrapper.take("description", str)
        if description and isinstance(schema, dict):
            schema = {"description": description} | schema
    # A schema in the wrong place would otherwise go unenforced.
    wrapper.refuse_rest("name", "strict")
    form.refuse_rest("name", "strict")
    return schema


def text_of(fields: Fields, name: str, kinds: list[str]) -> str:
    """Content is a string, or a list of parts that are all text."""
    if not isinstance(fields.left.get(name), list):
        return fields.take(name, str, "")
    parts = fields.each(name)
    for part in parts:
        if (kind := part.left.get("type")) in ("image_url", "input_image"):
            raise BadField(part.place("type"), f"is {kind}, but minigen reads only text; for images, use mlx-vlm")
        part.one_of("type", kinds)
    return "\n".join(part.need("text", str) for part in parts)


def logprobs_option(fields: Fields, wanted: bool) -> int | None:
    top = fields.take("top_logprobs", int, 0)
    if not 0 <= top <= 20 or (top and not wanted):
        raise BadField("top_logprobs", "must be from 0 to 20, and needs logprobs to be true")
    return top if wanted else None
