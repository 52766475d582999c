"""The life of an engine's thread, and the ways to wait for a job: what `Engine` and `Stream` both need."""

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from minigen.core.errors import MinigenError
from minigen.engine.job import Job
from minigen.engine.request import Result
from minigen.engine.scheduler import Scheduler
from minigen.engine.thread import EngineThread, Reply, is_forked
from minigen.models import device


class Runner:
    def __init__(self, batch: Scheduler, stream: mx.Stream) -> None:
        self._batch, self._thread = batch, EngineThread(stream, batch.step)
        self._shut_down = weakref.finalize(self, _shut_down, batch, self._thread)  # which runs once at most
        self._shut_down.atexit = False

    def close(self) -> None:
        """Cancel all requests, and give back the weights, the caches, the threads and MLX's cached buffers."""
        self._shut_down()
        self._thread.join()

    def _follow(self, job: Job, notify: Callable[[], object]) -> None:
        def changed() -> None:
            try:
                notify()
            except BaseException:  # it runs inside a step, which the other requests share
                logging.getLogger("minigen").exception("the function given to follow raised")

        job.notify = changed
        if job.has_ended:
            changed()
        elif not job.is_followed:
            job.is_followed = True
            self._thread.keep_stepping(lambda: job.has_ended, Reply())

    def _cancel(self, job: Job) -> None:
        self._batch.cancel(job)
        if not job.has_ended and not is_forked():
            with contextlib.suppress(MinigenError):  # the engine has been closed meanwhile, which ends the job too
                self._thread.call(self._batch.drop_cancelled)
            job.notify()

    def _wait_for(self, job: Job) -> Result[Any]:
        self._thread.step_until(lambda: job.has_ended)
        assert job.result
        return job.result


def _shut_down(batch: Scheduler, thread: EngineThread) -> None:
    """This never waits, since the garbage collector may call it in the middle of a step."""

    def let_go() -> None:
        batch.close()
        device.give_back_memory()

    batch.cancel_all()  # at once, so that no slow mask keeps the thread waiting
    thread.stop(let_go)
