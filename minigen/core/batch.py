"""The continuous batch: jobs join and leave at any step, and one step moves them all on.

Nothing is kept about a job outside its struct. Each step makes its arrays anew from the list of jobs, so none can fall
out of line with another.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import mlx.core as mx

from minigen.core.cache import Row, attend_each, forward
from minigen.core.job import BaseJob
from minigen.core.llama import Attend, Llama
from minigen.core.sampler import SamplerInput, apply_masks, sample

J = TypeVar("J", bound=BaseJob)


class Pass(NamedTuple, Generic[J]):
    rows: dict[J, Row]
    logits: mx.array  # for each sampled token of those rows, in order


class SamplerOutput(NamedTuple, Generic[J]):
    rows: dict[J, Row]
    tokens: mx.array  # likewise


class Batch(Generic[J]):
    def __init__(self, model: Llama, max_batch: int = 16, max_prefill_tokens: int = 256) -> None:
        self.model, self.max_batch, self.max_prefill_tokens = model, max_batch, max_prefill_tokens
        # A backend may bring faster forms of these two.
        self.attention: Callable[[Sequence[Row]], Attend] = attend_each
        self.sampler: Callable[[mx.array, Sequence[SamplerInput]], mx.array] = sample
        self.waiting: deque[J] = deque()
        self.running: list[J] = []

    def step(self) -> None:
        self.admit()
        started = self.pass_in_flight() or self.start_pass()
        if started and (output := self.sample(started)):
            self.before_accept(output)
            self.accept(output)
        self.retire()

    def admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch and self.make_room(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    def start_pass(self) -> Pass[J] | None:
        """One forward pass for all rows. The device works on it while the host builds the masks."""
        if not (rows := self.schedule(self.running)):
            return None
        self.add_drafts(rows)
        logits = self.launch(list(rows.values()))
        for row in rows.values():
            row.cache.tokens += row.tokens
        return Pass(rows, logits)

    def schedule(self, jobs: list[J]) -> dict[J, Row]:
        """Every job that is decoding gets a row. Prompts share the tokens for prefill, oldest first."""
        rows: dict[J, Row] = {}
        room = self.max_prefill_tokens
        for job in jobs:
            is_decoding = len(job.cache.tokens) >= job.length - 1
            is_due = not job.is_over and (is_decoding or room > 0) and self.may_run(job, rows)
            if is_due and (row := job.attempt(job.row, max(room, 1))):
                rows[job] = row
                room -= 0 if is_decoding else len(row.tokens)
        return rows

    def launch(self, rows: Sequence[Row], tokens: mx.array | None = None) -> mx.array:
        logits = forward(self.model, rows, self.attention(rows), tokens)
        if logits.size:
            mx.async_eval(logits)
        else:  # all are chunks of prompts, which leave nothing to sample
            mx.eval([row.cache.arrays() for row in rows])
        return logits

    def sample(self, started: Pass[J]) -> SamplerOutput[J] | None:
        """Start choosing a token for each row of the logits."""
        rows: dict[J, Row] = {}
        inputs: dict[int, SamplerInput] = {}  # by the index of their logits
        first = 0
        for job, row in started.rows.items():
            if row.sampled and (own := job.attempt(job.sampler_inputs, row.sampled)):
                inputs.update(enumerate(own, start=first))
                rows[job] = row
            first += row.sampled
        if not rows:
            return None
        logits = started.logits if len(inputs) == first else started.logits[mx.array(list(inputs))]
        owners = [job for job, row in rows.items() for _ in range(row.sampled)]
        tokens = self.choose(logits.astype(mx.float32), owners, list(inputs.values()))
        mx.async_eval(tokens)
        return SamplerOutput(rows, tokens)

    def choose(self, logits: mx.array, owners: list[J], inputs: list[SamplerInput]) -> mx.array:
        size = len(owners[0].vocabulary)  # a model may have more logits than there are tokens
        return self.sampler(apply_masks(logits[:, :size], inputs), inputs)

    def accept(self, output: SamplerOutput[J]) -> None:
        """Wait for the tokens. A job keeps them for as long as they equal its drafts, which later logits assumed."""
        tokens = iter(cast(list[int], output.tokens.tolist()))
        for job, row in output.rows.items():
            chosen = [next(tokens) for _ in range(row.sampled)]
            for token, draft in zip(chosen, [*row.drafts, None]):
                if not job.attempt(job.accept, token) or token != draft:
                    break
            self.after_accept(job, row)

    def retire(self) -> None:
        for job in [job for job in self.running if job.is_over]:
            self.release(job)
            self.running.remove(job)

    # Hooks, in the order in which a step calls them. The engine's scheduler fills them in.

    def make_room(self, job: J) -> bool:
        """Prepare for the next waiting job, or return False if it must go on waiting."""
        return True

    def pass_in_flight(self) -> Pass[J] | None:
        """A pass that an earlier step has started."""
        return None

    def may_run(self, job: J, earlier: dict[J, Row]) -> bool:
        return True

    def add_drafts(self, rows: dict[J, Row]) -> None: ...
    def before_accept(self, output: SamplerOutput[J]) -> None: ...
    def after_accept(self, job: J, row: Row) -> None: ...
    def release(self, job: J) -> None: ...
