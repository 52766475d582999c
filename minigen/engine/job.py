"""A request in flight: the core's job, with the policies that the request asks for, its output and its result."""

import dataclasses
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from minigen.automata.job_guide import JobGuide, NotReady
from minigen.constraint import JsonSchema
from minigen.core import job as core
from minigen.core.job import Policy, TokenLimit
from minigen.core.sampler import Sampling
from minigen.engine.output import Output
from minigen.engine.prompts import Encoded, Prompter
from minigen.engine.request import Request, Result, Update
from minigen.errors import MinigenError, RequestError
from minigen.policies.budget import Budget
from minigen.policies.drafts import Drafter
from minigen.policies.duplicates import Duplicates, tokens_of
from minigen.policies.forcing import Forcing
from minigen.policies.loops import Loops
from minigen.policies.markers import ProseLimit, ThoughtLimit
from minigen.policies.penalties import Bias, Penalties, Strengths
from minigen.policies.reading import Reading, place_of
from minigen.policies.reports import Ranking, Reports
from minigen.policies.stops import Stops
from minigen.policies.usual import UsualTokens

MAX_ANSWER_RESERVE = 2048  # tokens beyond the shortest answer that a thought must leave


class FreeGuide:
    """The guide of a request without a constraint. It has one state, which allows everything and may end."""

    start = ()

    def __init__(self, spell: Callable[[bytes], tuple[int, ...]]) -> None:
        self.spell = spell

    def mask(self, state: object) -> None: ...

    def close(self) -> None: ...

    def advance(self, state: object, token: int) -> object:
        return state

    def is_finished(self, state: object) -> bool:
        return False

    def ending(self, state: object) -> bytes:
        return b""

    def fits(self, state: object, room: int) -> bool:
        return room >= 0

    def ready(self) -> bool:
        return True


class Explained(NamedTuple):
    token: int
    logprob: float
    favourite: tuple[int, float]
    allowed: int
    removed: float
    overruled: bool  # whether the mask forbade the favourite
    alternatives: Ranking
    stage: str
    causes: tuple[str, ...]


class Job(core.Job):
    """Of its members, `result` and `read` are public. `result` is None until the request has ended."""

    guide: JobGuide

    def __init__(self, request: Request, prompter: Prompter, encoded: Encoded, max_tokens: int) -> None:
        self.request = request
        self._unparsed: Result[Any] | None = None
        self._result: Result[Any] | None = None
        self.cancelled = False
        self.notify: Callable[[], object] = lambda: None
        self.prompt_tokens, self.cached_tokens, self.steps = len(encoded.tokens), 0, 0

        tokenizer = prompter.tokenizer
        stages, has_unique = prompter.stages(request, encoded)
        vocabulary = prompter.dialect.vocabulary if stages and stages.thought != "raw" else tokenizer.vocabulary
        guide: Any = JobGuide(stages.term(), vocabulary) if stages else FreeGuide(tokenizer.usual)
        needed = guide.needed() if stages else 0
        if needed > max_tokens:
            limit = "max_tokens is" if max_tokens == request.max_tokens else "the context window has room for"
            what = "the constraint" if request.constraint else "a call" if request.tools else "closing the thought"
            raise RequestError(f"{what} needs {needed} tokens, but {limit} {max_tokens}")

        is_json = isinstance(request.constraint, JsonSchema)
        reading = Reading(stages, guide, is_json, encoded.starts_text and vocabulary.strips_space)
        usual = UsualTokens(guide, tokenizer.usual) if stages else None
        self.reports = None if request.logprobs is None else Reports(request.logprobs)
        controls = [tokenizer.controls[text] for text in request.stop or () if text in tokenizer.controls]
        stop_ids = [token for token in controls if not vocabulary.tokens[token]]
        policies = _policies(request, reading, has_unique, stop_ids, spare=max_tokens - needed)
        policies += [policy for policy in (usual, self.reports) if policy]
        super().__init__(encoded.tokens, max_tokens, vocabulary, guide, _sampling(request), policies)
        self.end_ids = self.end_ids.union(stop_ids)
        self.output = Output(reading, self.reports)
        self.drafter = Drafter(self, usual, is_json or bool(request.tools))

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
        return self.prompt_tokens if self.has_ended else min(len(self.cache.tokens), self.prompt_tokens)

    def read(self, since: int = 0) -> list[Update]:
        """The updates from this index on. All of them are there once `result` is set."""
        return [entry.update for entry in self.output.entries[since:]]

    def explain(self) -> list[Explained]:
        """What the model thought of each token, and what shaped it. This needs a request with `logprobs`."""
        explained = []
        for point in self.trail[1 : self.last.position + 1]:
            if self.reports and (report := self.reports.at(point.position - 1)):
                following = self.reports.at(point.position)
                causes = [report.cause, "draft" if following and following.follows_guess else ""]
                causes.append("" if tokens_of(point) == (point.token,) else "dropped as a repeat")
                overruled = report.top[0][1] > report.alternatives[0][1]
                effects = report.allowed, report.removed, overruled, report.alternatives
                stage = place_of(point).stage
                explained.append(
                    Explained(point.token, report.logprob, report.top[0], *effects, stage, tuple(filter(None, causes)))
                )
        return explained

    def fail(self, error: Exception) -> None:
        """A job whose guide needs more time just misses the rest of this step. Nothing about it has changed."""
        if not isinstance(error, NotReady):
            super().fail(error)

    def finish(self) -> None:
        """Set the result of a job that is done, has failed or was cancelled."""
        if self.has_ended:
            return
        self.guide.close()
        self.output.release(self, final=True)
        text, calls = self.output.whole(self, "text"), self.output.calls(self)
        reason: Any = "error" if self.error else self.last.reason if self.last.done else "cancelled"
        points = self.trail[1 : self.last.position + 1]
        thought_tokens = sum(place_of(point).stage == "thought" for point in points)
        self._unparsed = Result(
            text=text,
            value=None if self.request.constraint else text,
            tokens=[token for point in points for token in tokens_of(point)],
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            error=describe(self.error) if self.error else None,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            steps=self.steps,
            logprobs=self.output.logprobs() if self.reports else None,
            reasoning=self.output.whole(self, "reasoning") or None,
            reasoning_tokens=thought_tokens,
            tool_calls=calls,
        )


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, MinigenError) else f"{type(error).__name__}: {error}"


def _policies(request: Request, reading: Reading, has_unique: bool, stop_ids: list[int], spare: int) -> list[Policy]:
    """In order: the first to set a mask, or to name a detour, decides. `spare` tokens are beyond the least answer."""
    forcing, stages = Forcing(reading.guide), reading.stages
    policies: list[Policy] = [reading, forcing]
    if has_unique:
        policies.append(Duplicates(forcing))
    if request.stop:
        policies.append(Stops(forcing, request.stop, stop_ids))
    if request.stop_loops == "always" or (request.stop_loops and (reading.is_json or request.tools)):
        policies.append(Loops(forcing, reading, in_free_text=request.stop_loops == "always"))
    if stages and stages.may_think:
        # A thought leaves half of the spare tokens to the answer, or a quarter if the caller has set its length.
        reserve = min(spare // (2 if request.thinking_tokens is None else 4), MAX_ANSWER_RESERVE)
        asked = spare if request.thinking_tokens is None else request.thinking_tokens
        limit = 0 if request.thinking is False else min(spare - reserve, asked)
        policies.append(ThoughtLimit(forcing, reading, stages.closer, limit))
    if stages and stages.is_prose and not stages.calls.required:
        policies.append(ProseLimit(forcing, reading))
    policies.append(Budget(forcing) if stages else TokenLimit())
    if request.repetition_penalty or request.presence_penalty or request.frequency_penalty:
        factor, presence, frequency = request.repetition_penalty, request.presence_penalty, request.frequency_penalty
        policies.append(Penalties(Strengths(factor or 1, presence or 0, frequency or 0)))
    if request.logit_bias:
        policies.append(Bias(request.logit_bias))
    return policies


def _sampling(request: Request) -> Sampling:
    temperature = request.temperature
    if temperature is None:
        temperature = 0 if (request.top_k, request.top_p, request.min_p) == (None, None, None) else 1
    return Sampling(
        temperature=temperature if temperature > 1e-6 else 0,
        top_k=request.top_k or math.inf,
        top_p=math.inf if request.top_p is None or request.top_p == 1 else request.top_p,
        min_p=request.min_p or 0,
        seed=secrets.randbits(64) if request.seed is None else request.seed,
    )
