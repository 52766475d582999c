"""Keeps one job's slow constraint from stopping the others.

A job's work first runs in the step. If that takes too long, it starts again on a thread, and the job sits out until it
is done. Most of what it had found is cached by then. Timing decides which rows share a pass, and never what a mask is.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minigen.automata.limits import WorkStopped, with_check
from minigen.core.job import BaseJob

SECONDS_IN_STEP = 0.03
SECONDS_BETWEEN_LOOKS = 0.005
PATIENCE = 0.25  # seconds of a job's work in the background, after which it gives way to quicker jobs
TURN = 0.004  # seconds. Python runs one thread at a time, so each wait in a step would cost it a turn of every worker.

T = TypeVar("T")


class SlowJob(BaseJob):
    cancelled = False
    slow_work: threading.Thread | None = None  # the last, until the job has moved on
    slow_seconds = 0.0
    rest = 0.0  # seconds, after each of its turns

    @property
    def is_busy(self) -> bool:
        return self.slow_work is not None and self.slow_work.is_alive()

    def attempt(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """Also gives None if the work goes on in the background. Any other must wait for that."""
        if self.is_busy:
            return None
        if not threading.main_thread().is_alive():  # Python then starts no more threads
            return super().attempt(work, *arguments)
        self._deadline = time.perf_counter() + SECONDS_IN_STEP
        with contextlib.suppress(WorkStopped):
            return with_check(self._check_time, super().attempt, work, *arguments)
        self.slow_work = threading.Thread(None, self._go_on, "minigen-worker", (work, *arguments), daemon=True)
        self.slow_work.start()
        return None

    def stop_slow_work(self) -> None:
        """For a job that is over. Its work ends at the next check of the meter."""
        if self.slow_work and self.is_busy:
            self.slow_work.join()
        self.slow_work = None

    def _go_on(self, work: Callable[..., object], *arguments: Any) -> None:
        self._turn_began = time.thread_time()
        with contextlib.suppress(WorkStopped):
            with_check(self._take_turns, super().attempt, work, *arguments)

    def _check_time(self, _: int) -> None:
        if time.perf_counter() > self._deadline:
            raise WorkStopped

    def _take_turns(self, _: int) -> None:
        if self.cancelled:
            raise WorkStopped
        if (worked := time.thread_time() - self._turn_began) > TURN:
            self.slow_seconds += worked
            self._turn_began += worked
            time.sleep(self.rest)


def share_time(jobs: Sequence[SlowJob]) -> None:
    """While there are quicker jobs, the slow ones together get at most half of the time."""
    slow = [job for job in jobs if job.slow_seconds >= PATIENCE]
    for job in slow:
        job.rest = TURN * (2 * len(slow) - 1) if len(slow) < len(jobs) else 0
    if jobs and all(job.is_busy for job in jobs):  # or empty steps would take the interpreter from the workers
        time.sleep(SECONDS_BETWEEN_LOOKS)
