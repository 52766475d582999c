"""The continuous batch: jobs join and leave at any step, and one step moves them all on.

Nothing is kept about a job outside its struct. Each step makes its arrays anew from the list of jobs, so none can fall
out of line with another, and a step may be interrupted anywhere.
"""

from collections import deque
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import mlx.core as mx

from minigen.core.cache import Row, attend_each, forward
from minigen.core.job import Job
from minigen.core.llama import Llama
from minigen.core.sampler import Draw, apply_masks, sample

J = TypeVar("J", bound=Job)


class Picks(NamedTuple, Generic[J]):
    rows: dict[J, Row]
    tokens: mx.array  # one for each sampled token of those rows, in order


class Batch(Generic[J]):
    def __init__(self, model: Llama, max_batch: int = 16, step_tokens: int = 256) -> None:
        self.model, self.max_batch, self.step_tokens = model, max_batch, step_tokens
        self.waiting: deque[J] = deque()
        self.running: list[J] = []

    def step(self) -> None:
        self.admit()
        self.run([job for job in self.running if not job.last.done])
        self.retire()

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            self.running.append(self.waiting.popleft())

    def retire(self) -> None:
        self.running = [job for job in self.running if not (job.last.done or job.error)]

    def run(self, jobs: list[J]) -> None:
        if rows := self.plan(jobs):
            logits = self.feed(list(rows.values()))
            self.accept(self.pick(rows, logits))

    def plan(self, jobs: list[J]) -> dict[J, Row]:
        """Every job that is writing gets a row. Prompts share the step's allowance of tokens, oldest first."""
        rows: dict[J, Row] = {}
        room = self.step_tokens
        for job in jobs:
            is_writing = len(job.cache.tokens) >= job.length - 1
            if is_writing or room > 0:
                with job.contained():
                    rows[job] = job.row(max(room, 1))
                    if not is_writing:
                        room -= len(rows[job].tokens)
        return rows

    def feed(self, rows: Sequence[Row]) -> mx.array:
        """Start one pass for all rows. The device works on it while the host builds the masks."""
        logits = self.submit(rows)
        for row in rows:
            row.cache.tokens += row.tokens
        return logits

    def submit(self, rows: Sequence[Row]) -> mx.array:
        logits = forward(self.model, rows, attend_each(rows))
        mx.async_eval(logits)
        return logits

    def pick(self, rows: dict[J, Row], logits: mx.array) -> Picks[J]:
        """Start choosing a token for each row of the logits."""
        picked: dict[J, Row] = {}
        draws: dict[int, Draw] = {}  # by the index of their logits
        first = 0
        for job, row in rows.items():
            if row.sampled:
                with job.contained():
                    draws.update(enumerate(job.draws(row.sampled), start=first))
                    picked[job] = row
            first += row.sampled
        if not draws:
            return Picks({}, mx.array([], mx.int32))
        if len(draws) < logits.shape[0]:  # a job failed just now, and its logits go unused
            logits = logits[mx.array(list(draws))]
        size = len(next(iter(picked)).vocabulary)  # a model may have more logits than there are tokens
        tokens = self.choose(logits.astype(mx.float32), size, list(draws.values()))
        mx.async_eval(tokens)
        return Picks(picked, tokens)

    def choose(self, logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
        return sample(apply_masks(logits[:, :size], draws), draws)

    def accept(self, picks: Picks[J]) -> None:
        """Wait for the tokens. A job keeps them for as long as they equal its guesses, which later logits assumed."""
        tokens = iter(cast(list[int], picks.tokens.tolist()))
        for job, row in picks.rows.items():
            chosen = [next(tokens) for _ in range(row.sampled)]
            with job.contained():
                for token, guess in zip(chosen, [*row.guesses, None]):
                    if not job.accept(token) or token != guess:
                        break
