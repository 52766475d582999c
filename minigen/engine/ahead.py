"""The step for a GPU, which must never run dry while the host reads tokens and builds masks.

A step samples from the pass that the last one started, and starts the next pass from those tokens before it has read
them. So the host's work overlaps the device's. If a policy then turns a token down, that row of the pass is wasted, as
it is after a wrong guess. A draft needs the token itself, so a step with drafts waits for it, as on the CPU.
"""

import mlx.core as mx

from minigen.core.cache import Row
from minigen.core.sampler import NO_TOKEN
from minigen.engine.job import Job
from minigen.engine.scheduler import Scheduler


class AheadScheduler(Scheduler):
    draft_margin = 0.15  # drafts give up the overlap

    _in_flight: tuple[dict[Job, Row], mx.array] | None = None

    def run(self, jobs: list[Job]) -> None:
        rows, logits = self._take_flight(jobs)
        if not rows:
            return self._start(jobs)
        picks = self.pick(rows, logits)
        if self.drafts(list(picks.rows), len(picks.rows)):  # the next tokens look easy to guess
            return self.accept(picks)

        going_on = {job: index for index, job in enumerate(picks.rows) if job.last.position + 1 < job.max_tokens}
        ahead = {job: Row(job.cache, job.length, [NO_TOKEN], 1) for job in going_on}
        others = self.plan([job for job in jobs if job not in rows])
        if not ahead and not others:
            return self.accept(picks)
        unread = mx.maximum(picks.tokens[mx.array(list(going_on.values()), mx.int32)], 0)
        known = mx.array([token for row in others.values() for token in row.tokens], mx.int32)
        logits = self.submit([*ahead.values(), *others.values()], mx.concatenate([unread, known]) if others else unread)
        for row in others.values():
            row.cache.tokens += row.tokens
        chosen: list[int] = picks.tokens.tolist()  # type: ignore[assignment]
        for job, index in going_on.items():
            job.cache.tokens.append(chosen[index])
        self.accept(picks)
        self._in_flight = ahead | others, logits
        return None

    def retire(self) -> None:
        super().retire()
        if not self.running:
            self._in_flight = None

    def _start(self, jobs: list[Job]) -> None:
        """Start a pass. It is left in flight, unless it has drafts or some caller is waiting for a first token."""
        if rows := self.with_drafts(self.plan(jobs)):
            logits = self.feed(list(rows.values()))
            has_drafts = any(row.sampled > 1 for row in rows.values())
            if has_drafts or self.suspects or not any(job.last.position for job in rows):
                self.finish_pass(rows, logits)
            else:
                self._in_flight = rows, logits

    def _take_flight(self, jobs: list[Job]) -> tuple[dict[Job, Row], mx.array]:
        """The rows in flight that end where their jobs now stand, with their logits."""
        (rows, logits), self._in_flight = self._in_flight or ({}, mx.array([])), None
        sampled = [job for job, row in rows.items() if row.sampled]
        current = {
            job: index
            for index, job in enumerate(sampled)
            if job in jobs and rows[job].start + len(rows[job].tokens) == len(job.cache.tokens) == job.length
        }
        if 0 < len(current) < len(sampled):
            logits = logits[mx.array(list(current.values()))]
        return {job: rows[job] for job in current}, logits
