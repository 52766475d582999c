"""A request in flight: the core's job, with its drafts, its output and its result."""

import dataclasses
from collections.abc import Callable
from typing import Any

from minigen.core.errors import MinigenError
from minigen.core.job import Snapshot
from minigen.core.sampler import SamplerInput
from minigen.engine.output import Output
from minigen.engine.plan import Plan
from minigen.engine.reports import Reports
from minigen.engine.request import Request, Result, Update
from minigen.engine.slow import SlowJob
from minigen.engine.speculation import PromptLookup
from minigen.policies.canonical import CanonicalTokens
from minigen.policies.penalties import Penalties, amounts_of
from minigen.policies.tracker import StageTracker, progress_of
from minigen.policies.unmarked_calls import UnmarkedCalls


class Job(SlowJob):
    """Of its members, `request`, `result` and `read` are public. `result` is None until it has ended."""

    def __init__(self, request: Request, prompt: list[int], max_tokens: int, plan: Plan) -> None:
        super().__init__(prompt, max_tokens, plan.vocabulary, plan.guide, plan.params, plan.policies)
        self.request, self.controls, self.end_ids = request, plan.controls, self.end_ids.union(plan.stop_ids)
        self.notify: Callable[[], object] = lambda: None
        self.is_followed = False
        self.cached_tokens = self.steps = 0

        policy: dict[type, Any] = {type(each): each for each in plan.policies}
        self.penalties: Penalties | None = policy.get(Penalties)
        self.bias = amounts_of(request.logit_bias or {})
        self.reports = None if request.logprobs is None else Reports(request.logprobs, len(plan.vocabulary))
        self.output = Output(policy[StageTracker], self.reports, policy.get(UnmarkedCalls), plan.opening)
        self.lookup = PromptLookup(
            self, policy.get(CanonicalTokens), policy[StageTracker].is_json or bool(request.tools)
        )

        self._last_input: tuple[Snapshot, SamplerInput] | None = None
        self._unparsed: Result[Any] | None = None
        self._result: Result[Any] | None = None

    @property
    def is_over(self) -> bool:
        return self.cancelled or (super().is_over and not self.is_busy)

    def sampler_input(self, snapshot: Snapshot) -> SamplerInput:
        """The last one is kept, since a mask that was made in the background is asked for again."""
        if not self._last_input or self._last_input[0] is not snapshot:
            self._last_input = snapshot, super().sampler_input(snapshot)
        return self._last_input[1]

    @property
    def has_ended(self) -> bool:
        return self._unparsed is not None

    @property
    def result(self) -> Result[Any] | None:
        if self._unparsed and not self._result:
            self._result = self._parsed(self._unparsed)
        return self._result

    def _parsed(self, result: Result[Any]) -> Result[Any]:
        """A validator is the caller's own code, so it runs on the caller's thread and never inside a step."""
        constraint = self.request.constraint
        if not constraint or result.tool_calls or result.finish_reason in ("error", "cancelled"):
            return result
        try:
            return dataclasses.replace(result, value=constraint._parse(result.text))
        except Exception as error:  # a Pydantic validator can ask for more than its schema says
            return dataclasses.replace(result, finish_reason="error", error=describe(error))

    @property
    def prompt_read(self) -> int:
        return len(self.prompt) if self.has_ended else min(len(self.cache.tokens), len(self.prompt))

    def read(self, since: int = 0) -> list[Update]:
        """The updates from this index on. All of them are there once `result` is set."""
        return [entry.update for entry in self.output.entries[since:]]

    def finish(self) -> None:
        """Set the result of a job that is done, has failed or was cancelled."""
        if self.has_ended:
            return
        self.stop_slow_work()
        self._last_input = None
        try:
            self._unparsed = self._as_result()
        except Exception as error:  # whatever happens, its caller must not be left waiting
            self.error, self._unparsed = error, Result("", None, [], "error", describe(error))

    def _as_result(self) -> Result[Any]:
        self.output.release(self, final=True)
        text, calls = self.output.whole(self, "text"), self.output.calls(self)
        reason: Any = self.last.reason if self.last.done else "cancelled"
        if self.error:
            reason = "error"
        snapshots = self.history[1 : self.last.position + 1]
        thought_tokens = sum(progress_of(snapshot).stage == "thought" for snapshot in snapshots)
        return Result(
            text=text,
            value=None if self.request.constraint else text,
            tokens=[token for snapshot in snapshots for token in snapshot.written],
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            error=describe(self.error) if self.error else None,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            steps=self.steps,
            logprobs=self.output.logprobs() if self.reports else None,
            reasoning=self.output.whole(self, "reasoning") or None,
            reasoning_tokens=thought_tokens,
            tool_calls=calls,
        )


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, MinigenError) else f"{type(error).__name__}: {error}"
