"""One request in flight. Everything about it that changes is in this struct, so a batch is only a list of jobs."""

import contextlib
import random
from collections.abc import Iterator, Sequence

from minigen.engine.answer import Answer
from minigen.engine.drafts import Drafter
from minigen.engine.request import FinishReason, Request, Result
from minigen.engine.sampler import Draw, Pick
from minigen.engine.trail import Point
from minigen.errors import MinigenError
from minigen.model.cache import KVCache
from minigen.model.llama import Row


class Job:
    """Only `result` is public. It is None until the request has ended."""

    def __init__(self, prompt: list[int], answer: Answer, drafting: bool) -> None:
        self.result: Result | None = None
        self.failure: Exception | None = None
        self.cancelled = False
        self.prompt, self.answer = prompt, answer
        self.request: Request = answer.request
        self.seed = random.SystemRandom().getrandbits(64) if self.request.seed is None else self.request.seed
        self.cache = KVCache(expected=len(prompt), limit=len(prompt) + answer.max_tokens)
        self.fed: list[int] = []  # the tokens whose keys and values the cache holds
        self.cached_tokens = 0
        self.steps = 0
        self._drafter = Drafter(prompt, answer) if drafting else None
        self._draft: list[Point] = []

    @property
    def is_prefilling(self) -> bool:
        return len(self.fed) < len(self.prompt) - 1

    def row(self, room: int) -> Row:
        """This step's input: a chunk of the prompt, or the newest token and a draft of the next ones."""
        tokens = self.prompt + self.answer.tokens
        # Whatever a rewind or a wrong draft left in the cache is dropped here, and written over.
        start = min(len(self.fed), len(tokens) - 1)
        while start > len(self.prompt) and self.fed[len(self.prompt) : start] != tokens[len(self.prompt) : start]:
            start -= 1
        del self.fed[start:]
        if len(tokens) - start > room:
            return Row(tokens[start : start + room], start, self.cache, 0)
        if self._drafter:
            self._draft = self._drafter.draft(min(start + room, self.cache.limit - 1) - len(tokens))
        return Row(tokens[start:] + [point.token for point in self._draft], start, self.cache, 1 + len(self._draft))

    def draws(self, row: Row) -> list[Draw]:
        return [self.answer.draw(self.answer.trail + self._draft[:count], self.seed) for count in range(row.sampled)]

    def advance(self, row: Row, picks: Sequence[Pick]) -> None:
        """Keep the chosen tokens for as long as they equal the draft, since later logits assumed it."""
        self.fed += row.tokens
        answer = self.answer
        for index, pick in enumerate(picks):
            if self._drafter:
                self._drafter.record(index, pick.token)
            as_drafted = index < len(self._draft) and pick.token == self._draft[index].token
            grew = answer.accept(pick, as_drafted)
            self.steps += index == 0 and bool(grew or answer.finish_reason)
            if not grew or not as_drafted or answer.finish_reason:
                break
        if picks:
            answer.release()

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """An exception in this block ends this job and no other."""
        try:
            yield
        except Exception as error:
            self.finish("error", error)

    def finish(self, reason: FinishReason, failure: Exception | None = None) -> None:
        if self.result is not None:
            return
        answer, constraint = self.answer, self.request.constraint
        answer.output.release(answer.trail[-1].size, final=True)
        text, value = "".join(answer.output.pieces), None
        if reason not in ("cancelled", "error") or not constraint:
            try:
                value = constraint._parse(text) if constraint else text
            except Exception as error:  # a Pydantic validator can ask for more than its schema says
                reason, failure = "error", error
        reports = [point.report.logprob for point in answer.trail if point.report]
        self.failure = failure
        self.result = Result(
            text=text,
            value=value,
            tokens=answer.tokens,
            finish_reason=reason,
            error=describe(failure) if failure else None,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            steps=self.steps,
            logprobs=None if self.request.logprobs is None else reports,
        )


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, MinigenError) else f"{type(error).__name__}: {error}"
