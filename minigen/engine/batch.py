"""The continuous batch: which jobs run, and the step that moves them all on.

One thread at a time may call `step` or `retire`; `engine.py` sees to that. A step may be interrupted anywhere, since
each job works out from its own tokens what its cache still lacks.
"""

from collections import deque

import mlx.core as mx

from minigen import device
from minigen.engine.job import Job
from minigen.engine.prefixes import Prefix, PrefixCache, shared_length
from minigen.engine.sampler import Draw, Pick, sample
from minigen.model.cache import KVCache
from minigen.model.llama import Llama, Row

WORTH_WAITING = 16  # tokens that another job is about to prefill, for which it pays to wait a step


class Batch:
    def __init__(self, model: Llama, vocabulary_size: int, max_batch: int, kv_bytes: int, prefix_bytes: int) -> None:
        self.model, self.vocabulary_size, self.max_batch = model, vocabulary_size, max_batch
        self.kv_tokens = kv_bytes // model.kv_bytes_per_token
        self.step_tokens = device.step_tokens()
        self.prefixes = PrefixCache(prefix_bytes, model.kv_bytes_per_token)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []

    def step(self) -> None:
        self.retire()
        self._admit()
        rows = self._choose_rows()
        for job, picks in self._run_contained(rows).items():
            with job.contained():
                job.advance(rows[job], picks)
        self.retire()

    def _run(self, rows: dict[Job, Row]) -> dict[Job, list[Pick]]:
        """One forward pass and one sampling pass for all rows."""
        logits = self.model(list(rows.values()))
        caches = [row.cache.layers for row in rows.values() if not row.sampled]
        mx.async_eval(logits, caches)  # the device works while the host builds the masks
        draws: list[Draw] = [draw for job, row in rows.items() for draw in job.draws(row)]
        picks = iter(sample(logits, draws, self.vocabulary_size) if draws else ())
        mx.eval(caches)  # no logits depend on a prompt chunk's last layer
        return {job: [next(picks) for _ in range(row.sampled)] for job, row in rows.items()}

    def _run_contained(self, rows: dict[Job, Row]) -> dict[Job, list[Pick]]:
        """If the shared pass raises, run each row alone, so that only the one at fault fails."""
        if len(rows) > 1:
            try:
                return self._run(rows)
            except Exception:
                pass
        picks: dict[Job, list[Pick]] = {}
        for job, row in rows.items():
            with job.contained():
                picks |= self._run({job: row})
        return picks

    def _admit(self) -> None:
        """In order of arrival, while there is a free row and room for the whole of the next job's cache."""
        while self.waiting and len(self.running) < self.max_batch:
            job = self.waiting[0]
            if job not in self.running:
                if sum(other.cache.limit for other in [*self.running, job]) > self.kv_tokens:
                    return
                self.running.append(job)
            self.waiting.popleft()

    def _choose_rows(self) -> dict[Job, Row]:
        """Every job that is writing gets a row. Prompts share the step's allowance of tokens, oldest first."""
        rows: dict[Job, Row] = {}
        room = self.step_tokens
        for job in self.running:
            with job.contained():
                if not job.fed and (room <= 0 or not self._start(job, rows)):
                    continue
                if not job.is_prefilling:
                    rows[job] = job.row(self.step_tokens)
                elif room > 0:
                    rows[job] = job.row(room)
                    room -= len(rows[job].tokens)
        return rows

    def _start(self, job: Job, rows: dict[Job, Row]) -> bool:
        """Start from the longest known prefix, unless a job in this very step is computing a longer one."""
        running = (Prefix(other.fed, other.cache) for other in self.running if other.result is None)
        length, source = self.prefixes.longest(job.prompt, running)
        coming = max((shared_length(other.prompt, job.prompt) for other in rows), default=0)
        if self.prefixes.limit_bytes and coming > length + WORTH_WAITING:
            return False
        if source:
            job.cache.start_from(source, length)
            job.fed, job.cached_tokens = job.prompt[:length], length
        return True

    def retire(self) -> None:
        """Let go of the jobs that have ended or were cancelled."""
        for job in [*self.running, *self.waiting.copy()]:
            if reason := job.answer.finish_reason or (job.cancelled and "cancelled"):
                job.finish(reason)
            if job.result is None:
                continue
            if job in self.running:
                self.running.remove(job)
            if job in self.waiting.copy():
                self.waiting.remove(job)
            cache, job.cache = job.cache, KVCache(0, 0)  # the caller may keep the job for a long time
            if job.result.finish_reason in ("stop", "length", "repetition"):
                self.prefixes.add(job.fed, cache)
