"""The hooks of the core's step, filled in with what many callers need: a limit on memory, prefix caching, drafts, and a
way past failures.

Only the engine's thread calls `step` and `close`. Any thread may queue or cancel a job.
"""

import contextlib
import logging
from collections import deque
from typing import NamedTuple

import mlx.core as mx

from minigen.core.batch import Batch
from minigen.core.cache import KVCache, Row
from minigen.core.errors import MinigenError
from minigen.core.job import BaseJob
from minigen.core.llama import Llama
from minigen.core.sampler import SamplerInput
from minigen.engine.job import Job
from minigen.engine.prefixes import PrefixCache
from minigen.engine.reports import with_reports
from minigen.engine.slow import share_time
from minigen.engine.speculation import worth_feeding
from minigen.engine.thread import CLOSED, FORKED, is_forked
from minigen.models.backends import Backend
from minigen.policies.penalties import biased, penalised


class Limits(NamedTuple):
    max_batch: int
    kv_tokens: int
    drafting: bool


class Scheduler(Batch[Job]):
    draft_margin = 0.0  # tokens a row that drafts must promise beyond their cost

    def __init__(self, model: Llama, backend: Backend, limits: Limits, prefixes: PrefixCache) -> None:
        super().__init__(model, limits.max_batch, backend.max_prefill_tokens)
        self.backend, self.limits, self.prefixes = backend, limits, prefixes
        self.caches = backend.caches(model, limits.kv_tokens)
        self.attention, self.sampler = self.caches.attention, backend.sample
        self.cancelled: deque[Job] = deque()
        self.changed: dict[Job, None] = {}  # whose callers have yet to be told
        self.isolated: list[Job] = []  # one of these made a shared pass fail, so each runs alone
        self.alone: Job | None = None  # the one whose step this is
        self.is_closed = False

    def step(self) -> None:
        """The core's step for all jobs together, and then for each isolated one."""
        share_time(self.running)
        for alone in [None, *self.isolated]:
            self.alone = alone
            try:
                self.drop_cancelled()
                super().step()
            except Exception as error:
                self.recover(error)
        self._notify()

    def submit(self, job: Job) -> None:
        self.waiting.append(job)
        self.check_open()  # afterwards, so that a job is either refused here or found by `close`

    def check_open(self) -> None:
        if self.is_closed:
            raise MinigenError(CLOSED)
        if is_forked():
            raise MinigenError(FORKED)

    def close(self) -> None:
        """End every job, and let go of every array, whoever may still hold the model."""
        self.prefixes.clear()
        self.prefixes.limit = 0
        self.cancel_all()
        self.drop_cancelled()
        vars(self.model).clear()
        self._notify()

    def cancel_all(self) -> None:
        self.is_closed = True
        for job in [*self.waiting, *self.running]:
            self.cancel(job)

    def _notify(self) -> None:
        changed, self.changed = self.changed, {}
        for job in changed:  # last, since a caller's function may use the engine
            job.notify()

    def cancel(self, job: Job) -> None:
        """This only leaves word, so the garbage collector may call it in the middle of a step."""
        if not job.has_ended and not job.cancelled:
            job.cancelled = True
            self.cancelled.append(job)

    def drop_cancelled(self) -> None:
        while self.cancelled:
            if (job := self.cancelled[0]) not in self.running:
                with contextlib.suppress(ValueError):
                    self.waiting.remove(job)
                self.release(job)
            self.cancelled.popleft()
        self.retire()

    def recover(self, error: Exception) -> None:
        """A pass has failed, as when a device runs out of memory. Every cache may depend on it, so all are dropped."""
        self.prefixes.clear()
        for job in self.running:
            self._open_cache(job)
        jobs = [job for job in self.running if self._has_turn(job)]
        if not self.running and self.waiting:  # a job failed while being admitted
            self.running.append(self.waiting.popleft())
            jobs = self.running[-1:]
        if len(jobs) == 1:
            jobs[0].error, self.isolated = error, []
        else:
            logging.getLogger("minigen").warning(
                "a pass of %d requests failed, so each runs alone: %r", len(jobs), error
            )
            self.isolated += jobs

    def _has_turn(self, job: Job) -> bool:
        return job is self.alone if self.alone else job not in self.isolated

    def _open_cache(self, job: Job) -> None:
        self.caches.close(job.cache)
        job.cache = self.caches.open(len(job.prompt), len(job.prompt) + job.max_tokens)

    # The hooks

    def make_room(self, job: Job) -> bool:
        """A job reserves the whole of its cache at once, so none has to be evicted later."""
        reserved = sum(self.caches.reserved(len(each.prompt) + each.max_tokens) for each in [*self.running, job])
        if reserved > self.limits.kv_tokens:
            return False
        self._open_cache(job)
        return True

    def may_run(self, job: Job, earlier: dict[Job, Row]) -> bool:
        """A job takes its prefix only when there is room for its first chunk, as a longer one may be known by then."""
        if job.is_busy or not self._has_turn(job):
            return False
        if job.cache.tokens:
            return True
        running = [other.cache for other in self.running if not other.is_busy]
        if not self.prefixes.fill(job.cache, job.prompt, running, [other.prompt for other in earlier]):
            return False
        if job.last.position == 0:  # a job that starts over after a failed pass keeps its first count
            job.cached_tokens = len(job.cache.tokens)
        return True

    def add_drafts(self, rows: dict[Job, Row]) -> None:
        decoding = [job for job, row in rows.items() if row.sampled]
        for job, count in self.drafts(decoding, sum(len(row.tokens) for row in rows.values())).items():
            drafts = [snapshot.token for snapshot in job.history[job.last.position + 1 :][:count]]
            rows[job] = rows[job]._replace(tokens=rows[job].tokens + drafts, sampled=1 + count)

    def drafts(self, jobs: list[Job], rows: int) -> dict[Job, int]:
        """How many draft tokens of each job are worth adding to a step of this many rows. They stay in its history."""
        backend = self.backend
        if not jobs or not self.limits.drafting:
            return {}
        certain = [[1.0] * backend.max_draft * len(jobs)]
        if not any(worth_feeding(certain, rows, backend.draft_cost, self.draft_margin)):  # even if all were right
            return {}
        chances = []
        for job in jobs:
            limit = 0 if job.slow_work else min(backend.max_draft, job.max_tokens - job.last.position - 1)
            chances.append(job.attempt(job.lookup.draft, job, limit, backend.min_chance) or [])
        counts = worth_feeding(chances, rows, backend.draft_cost, self.draft_margin)
        return {job: count for job, count in zip(jobs, counts) if count}

    def choose(self, logits: mx.array, owners: list[Job], inputs: list[SamplerInput]) -> mx.array:
        snapshots = [job.history[row.position] for job, row in zip(owners, inputs)]
        scores = penalised(logits, [job.penalties for job in owners], snapshots)
        tokens = super().choose(biased(scores, [job.bias for job in owners]), owners, inputs)
        return with_reports(logits, tokens, inputs, [job.reports for job in owners])

    def after_accept(self, job: Job, row: Row) -> None:
        length_before = row.start + len(row.tokens) - len(row.drafts)
        if job.is_busy or job.last.done or job.length > length_before:
            job.steps += 1
        if not job.is_busy and not job.is_over:
            job.slow_work = None
            BaseJob.attempt(job, job.output.release, job)  # it is never slow
            self.changed[job] = None

    def release(self, job: Job) -> None:
        job.finish()
        self.changed[job] = None
        self.isolated = [other for other in self.isolated if other is not job]
        kept = self.prefixes.add(job.cache) if not job.error else []
        self.caches.close(job.cache)
        job.cache = KVCache(0, 0)  # the caller may keep the job for a long time
        mx.eval(kept)
