"""The core's batch, with what many callers need: a limit on memory, shared prefixes, drafts, and a way past failures.

One thread at a time may call `step` or `retire`; `turns.py` sees to that. Any thread may queue or cancel a job.
"""

import logging
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from minigen.core.batch import Batch, Picks
from minigen.core.cache import Row, forward
from minigen.core.llama import Llama
from minigen.core.sampler import Draw, apply_masks
from minigen.engine.job import Job
from minigen.models.kernels import Kernels
from minigen.policies.drafts import worth_feeding
from minigen.policies.penalties import adjust
from minigen.policies.prefixes import Prefixes
from minigen.policies.reports import with_reports


class Limits(NamedTuple):
    max_batch: int
    kv_tokens: int
    drafting: bool


class Scheduler(Batch[Job]):
    draft_margin = 0.0  # tokens a row that drafts must promise beyond their cost

    def __init__(self, model: Llama, kernels: Kernels, limits: Limits, prefixes: Prefixes) -> None:
        super().__init__(model, limits.max_batch, kernels.step_tokens)
        self.kernels, self.limits, self.prefixes = kernels, limits, prefixes
        self.caches = kernels.caches(model, model.norm.dtype, limits.kv_tokens)
        self.cancelled: deque[Job] = deque()
        self.abandoned: set[Job] = set()  # ended, but still in the queue, which is never searched
        self.suspects: set[Job] = set()  # one of these made a shared pass fail, so each runs alone

    def step(self) -> None:
        self.retire()
        self.admit()
        ready = []
        for job in self.running:
            with job.contained():
                if not job.last.done and job.guide.ready():
                    ready.append(job)
        together = [job for job in ready if job not in self.suspects]
        for jobs in [together, *([job] for job in ready if job in self.suspects)]:
            try:
                self.run(jobs)
            except Exception as error:
                self.recover(jobs, error)
        self.retire()

    def admit(self) -> None:
        """In order of arrival, while there is a free row and room for the whole of the next job's cache."""
        while self.waiting and len(self.running) < self.max_batch:
            job = self.waiting[0]
            if not job.has_ended and job not in self.running:
                reserved = sum(self.caches.reserved(other.cache.limit) for other in [*self.running, job])
                if reserved > self.limits.kv_tokens:
                    return
                self._open_cache(job)
                self.running.append(job)
            self.abandoned.discard(job)
            self.waiting.popleft()

    def cancel(self, job: Job) -> None:
        """This only leaves word, so the garbage collector may call it in the middle of a step."""
        if not job.has_ended and not job.cancelled:
            job.cancelled = True
            self.cancelled.append(job)

    def retire(self) -> None:
        while self.cancelled:
            job = self.cancelled[0]
            if not job.has_ended and job not in self.running:
                self.abandoned.add(job)
                job.finish()
                job.notify()
            self.cancelled.popleft()
        for job in [job for job in self.running if job.last.done or job.error or job.cancelled]:
            job.finish()
            if job.last.done:
                self.prefixes.add(job.cache)
            job.cache.tokens = []
            self.caches.close(job.cache)  # the caller may keep the job for a long time
            self.suspects.discard(job)
            job.notify()
            self.running.remove(job)
        if self.prefixes.copies and not self.running:  # no pass will follow, and they hold on to what they copy
            copies, self.prefixes.copies = self.prefixes.copies, []
            try:
                mx.eval(copies)
            except RuntimeError:  # out of memory
                self.prefixes.entries = {}

    def recover(self, jobs: list[Job], error: Exception) -> None:
        """A pass has failed, as when a device runs out of memory. Every cache may depend on it, so all are dropped."""
        self.prefixes.entries, self.prefixes.copies = {}, []
        for job in self.running:
            self._open_cache(job)
        if len(jobs) == 1:
            jobs[0].error, self.suspects = error, set()
        else:
            logging.getLogger("minigen").warning(
                "a pass of %d requests failed, so each runs alone: %r", len(jobs), error
            )
            self.suspects.update(jobs)

    def _open_cache(self, job: Job) -> None:
        job.cache.tokens = []
        self.caches.close(job.cache)
        job.cache = self.caches.open(job.cache.expected, job.cache.limit)

    def run(self, jobs: list[Job]) -> None:
        if rows := self.with_drafts(self.plan(jobs)):
            self.finish_pass(rows, self.feed(list(rows.values())))

    def finish_pass(self, rows: dict[Job, Row], logits: mx.array) -> None:
        self.accept(self.pick(rows, logits))
        mx.eval(self.caches.written(list(rows.values())))  # no token depends on a prompt's chunk

    def plan(self, jobs: list[Job]) -> dict[Job, Row]:
        """A job takes its prefix only when there is room for its first chunk, as a longer one may be known by then."""
        started: list[Job] = []
        room = self.step_tokens
        for job in jobs:
            if not job.cache.tokens:
                if room <= 0 or not self.prefixes.start(job, self.running, started):
                    continue
                if job.last.position == 0:  # a job that starts over after a failed pass keeps its first count
                    job.cached_tokens = len(job.cache.tokens)
            started.append(job)
            room -= max(job.length - len(job.cache.tokens) - 1, 0)
        return super().plan(started)

    def with_drafts(self, rows: dict[Job, Row]) -> dict[Job, Row]:
        writing = [job for job, row in rows.items() if row.sampled]
        for job, count in self.drafts(writing, sum(len(row.tokens) for row in rows.values())).items():
            guesses = [point.token for point in job.trail[job.last.position + 1 :][:count]]
            rows[job] = rows[job]._replace(tokens=rows[job].tokens + guesses, sampled=1 + count)
        return rows

    def drafts(self, jobs: list[Job], rows: int) -> dict[Job, int]:
        """How many guesses of each job are worth adding to a step of this many rows. They are left on its trail."""
        kernels, chances = self.kernels, dict[Job, list[float]]()
        if not jobs or not self.limits.drafting:
            return {}
        certain = [[1.0] * kernels.max_draft * len(jobs)]
        if not any(worth_feeding(certain, rows, kernels.draft_cost, self.draft_margin)):  # even if all were right
            return {}
        for job in jobs:
            with job.contained():
                limit = min(kernels.max_draft, job.max_tokens - job.last.position - 1)
                chances[job] = job.drafter.draft(job, limit, kernels.min_chance)
        counts = worth_feeding(list(chances.values()), rows, kernels.draft_cost, self.draft_margin)
        return {job: count for job, count in zip(chances, counts) if count}

    def submit(self, rows: Sequence[Row], tokens: mx.array | None = None) -> mx.array:
        logits = forward(self.model, rows, self.caches.attention(rows), tokens)
        # A chunk of a prompt needs no logits, which saves most of the last layer.
        needed = [logits] if logits.size else []
        mx.async_eval(self.prefixes.copies, needed, self.caches.written(rows))
        self.prefixes.copies = []
        return logits

    def choose(self, logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
        scores = apply_masks(adjust(logits[:, :size], draws), draws)
        return with_reports(logits, size, self.kernels.sample(scores, draws), draws)

    def accept(self, picks: Picks[Job]) -> None:
        before = {job: job.last.position for job in picks.rows}
        super().accept(picks)
        for job, position in before.items():
            if job.last.position > position or job.last.done:
                job.steps += 1
            if not job.last.done and not job.error:
                with job.contained():
                    job.output.release(job)
                    job.notify()
