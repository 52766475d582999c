"""The options of `Request` again, in the form in which an editor can complete and check them as keywords."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from minigen.engine.request import Tool


class PromptOptions(TypedDict, total=False):
    system: str | None
    template_options: Mapping[str, Any] | None
    special_tokens: bool


class ClassifyOptions(PromptOptions, total=False):
    raw: bool
    continue_final_message: bool


class CommonOptions(PromptOptions, total=False):
    max_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_loops: bool | Literal["always"]
    thinking: bool | None
    thinking_tokens: int | None


class ExtractOptions(CommonOptions, total=False):
    instructions: str | None
    examples: Sequence[tuple[str, Any]] | None
    quote: bool
    chunk_size: int | None
    progress: Callable[[int, int], object] | None


class ActOptions(CommonOptions, total=False):
    logprobs: int | None
    show_schema: bool | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool


class GenerateOptions(ActOptions, total=False):
    raw: bool
    tools: Sequence[Tool] | None
    continue_final_message: bool
