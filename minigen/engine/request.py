"""What goes into the engine and what comes out."""

import copy
import difflib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

from minigen.chat.messages import check_size, checked_message, checked_tools, offered_tools
from minigen.constraint import Constraint, JsonSchema
from minigen.core.errors import RequestError
from minigen.core.load import Json
from minigen.schema.classes import is_type

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tool = Mapping[str, Any] | Callable[..., Any]
FinishReason = Literal["stop", "length", "repetition", "incomplete", "tool_calls", "cancelled", "error"]
T = TypeVar("T")

MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1000
# name: (type, lowest, highest)
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, 2**63),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, 2**63),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "presence_penalty": (float, -1e6, 1e6),
    "frequency_penalty": (float, -1e6, 1e6),
    "logprobs": (int, 0, 20),
    "thinking_tokens": (int, 0, 2**63),
}
SWITCHES = ["raw", "parallel_tool_calls", "continue_final_message", "special_tokens"]
SET_BY_THE_ENGINE = {"messages", "tools", "add_generation_prompt"}


class _ChecksOptionNames:
    """A base class, since a `__new__` of Request's own would hide its fields from `help` and `inspect`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls, *_: Any, **options: Any) -> Self:
        for name in options.keys() - cls.__dataclass_fields__.keys():
            near = difflib.get_close_matches(name, cls.__dataclass_fields__, 1)
            raise RequestError(f"there is no option {name!r}" + (f"; did you mean {near[0]}?" if near else ""))
        return super().__new__(cls)


@dataclass(frozen=True)
class Request(_ChecksOptionNames):
    """A prompt and how to answer it. docs/python.md describes each option."""

    prompt: Prompt
    _: KW_ONLY
    constraint: Any = None  # a type or a dict becomes a `JsonSchema`
    max_tokens: int = 512
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    raw: bool = False
    stop_loops: bool | Literal["always"] = True
    show_schema: bool | None = None
    thinking: bool | None = None
    thinking_tokens: int | None = None
    template_options: Mapping[str, Any] | None = None
    tools: Sequence[Tool] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    special_tokens: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            if getattr(self, name) is not None or name == "max_tokens":
                check_number(name, getattr(self, name), *limits)
        for name in SWITCHES + [name for name in ("thinking", "show_schema") if getattr(self, name) is not None]:
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.40}")
        if not isinstance(self.stop_loops, bool) and self.stop_loops != "always":
            raise RequestError(f'stop_loops must be true, false or "always", not {self.stop_loops!r:.40}')
        if not isinstance(self.system, str | None):
            raise RequestError(f"system must be a string, not {self.system!r:.40}")
        # Copies, so that the caller's later changes cannot reach a request that is running.
        copies: dict[str, Any] = {
            "constraint": _checked_constraint(self.constraint),
            "prompt": _checked_prompt(self.prompt, self.raw),
            "stop": _checked_stop(self.stop),
            "logit_bias": _checked_bias(self.logit_bias),
            "template_options": _checked_variables(self.template_options),
            "tools": None if self.tools is None else checked_tools(self.tools),
            "tool_choice": copy.deepcopy(self.tool_choice),
        }
        for name, value in copies.items():
            object.__setattr__(self, name, value)
        offered_tools(copies["tools"] or (), self.tool_choice)

    @property
    def shows_schema_in_chat(self) -> bool:
        if not isinstance(self.constraint, JsonSchema):
            return False
        return self.constraint._has_description if self.show_schema is None else self.show_schema


class Logprob(NamedTuple):
    """A token's log-probability under the model's own distribution, before masks and penalties."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens there, best first, as (token, logprob)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Json


def call_as_json(id: str, name: str, arguments: Any) -> Json:
    """In OpenAI's form."""
    return {
        "id": id,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
    }


class CallPiece(NamedTuple):
    """More of a call's arguments, as JSON text. The first piece with an index opens that call."""

    index: int  # type: ignore[assignment]
    id: str
    name: str
    arguments: str


class Update(NamedTuple):
    """What an answer has gained. A job's updates add up to its result."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


class Dropped(NamedTuple):
    """A value that the model wrote for `extract`, and that the result lacks."""

    pointer: str  # where the model wrote it. An index counts within that one answer.
    value: str | float | bool
    reason: str


@dataclass(frozen=True)
class Result(Generic[T]):
    text: str
    value: T
    tokens: list[int]
    finish_reason: FinishReason
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    steps: int = 0
    logprobs: list[Logprob] | None = field(default=None, repr=False)
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    history: list[Json] = field(default_factory=list, repr=False)
    dropped: list[Dropped] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        lacking_in_older_pickles: Json = {"tool_calls": [], "spans": {}, "history": [], "dropped": []}
        vars(self).update(lacking_in_older_pickles | state)

    @property
    def message(self) -> Json:
        """The answer as an assistant's message in OpenAI's form, of plain JSON types."""
        calls = [call_as_json(*call) for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int if kind is int else int | float)
        or not lowest <= value <= highest
    ):
        limits = f"of at least {lowest}" if highest == 2**63 else f"from {lowest} to {highest}"
        raise RequestError(f"{name} must be {'an integer' if kind is int else 'a number'} {limits}, not {value!r:.40}")


def _checked_constraint(constraint: Any) -> Constraint[Any] | None:
    if isinstance(constraint, Constraint | None):
        return constraint
    if isinstance(constraint, dict) or is_type(constraint):
        return JsonSchema(constraint)
    kind = {"str": "Regex", "list": "Choice"}.get(type(constraint).__name__, "JsonSchema")
    raise RequestError(f"constraint must be a constraint, a type or a dict; try minigen.{kind}({constraint!r:.40})")


def _checked_prompt(prompt: Any, raw: bool) -> Prompt:
    if not isinstance(prompt, str | list | tuple):
        raise RequestError(f"prompt must be a string, a list of messages or of token ids, not {type(prompt).__name__}")
    if not prompt:
        raise RequestError("prompt is empty")
    if isinstance(prompt, str):
        return prompt
    if all(type(token) is int for token in prompt):
        return tuple(prompt)
    if raw:
        raise RequestError("raw needs a prompt of text or token ids, not messages")
    return tuple(checked_message(message, f"prompt[{index}]") for index, message in enumerate(prompt))


def _checked_variables(variables: Any) -> Mapping[str, Any] | None:
    if variables is None:
        return None
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise RequestError("template_options must map the names of a template's variables to their values")
    if taken := SET_BY_THE_ENGINE.intersection(variables):
        raise RequestError(f"template_options cannot set {min(taken)}, which comes from the request itself")
    check_size(variables, "template_options")
    return copy.deepcopy(dict(variables))


def _checked_stop(stop: Any) -> tuple[str, ...]:
    texts = tuple(stop or ()) if isinstance(stop, list | tuple | None) else (stop,)
    if len(texts) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(texts)} strings; the limit is {MAX_STOP_STRINGS}")
    for text in texts:
        if (
            not isinstance(text, str)
            or not 0 < len(text) <= MAX_STOP_LENGTH
            or text.encode(errors="ignore").decode() != text
        ):
            raise RequestError(f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters, not {text!r:.40}")
    return texts


def _checked_bias(bias: Any) -> Mapping[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise RequestError("logit_bias must map token ids to numbers")
    for token, amount in bias.items():
        check_number("logit_bias's token id", token, int, 0, 2**63)
        check_number(f"logit_bias[{token}]", amount, float, -1e30, 1e30)
    return dict(bias)
