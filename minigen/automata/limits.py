"""Limits on the work that a constraint may cause, and on the memory that it may hold."""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from minigen.core import memo
from minigen.core.errors import ConstraintError

MAX_BUILD_WORK = 30_000_000  # work is measured in the bytes of the terms and table entries that are made
WORK_PER_CHARACTER, MAX_CHARACTERS = 400, 100_000  # more for reading a long source, which is linear

T = TypeVar("T")


class PastLimit(Exception):
    """A term will not look for its completion, which would be too large. The message names the limit."""


class WorkStopped(BaseException):
    """Raised by a check to stop the work. No handler for errors may take it for one."""


def with_check(check: Callable[[int], None] | None, function: Callable[..., T], *arguments: Any) -> T:
    """Run a function, telling `check` of all the work that it does."""
    previous = memo.meter.check
    try:
        memo.meter.check = check
        return function(*arguments)
    finally:
        memo.meter.check = previous


def with_work_limit(work: float, function: Callable[[], T]) -> T:
    def spend(amount: int) -> None:
        nonlocal work
        work -= amount
        if work < 0:
            raise WorkStopped

    return with_check(spend, function)


def within_build_limit(function: Callable[[], T], what: str, source_size: int = 0) -> T:
    """Refuse what takes too much work. The verdict depends neither on the machine's speed nor on what is cached."""
    limit = MAX_BUILD_WORK + WORK_PER_CHARACTER * min(source_size, MAX_CHARACTERS)
    try:
        with contextlib.suppress(WorkStopped):
            # Work that passes here is within the limit, even if all that is cached has helped it.
            return with_work_limit(limit - memo.cache_budget.spent, function)
        memo.cache_budget.clear()  # the limit is above the cache budget, so that has run out already
        return with_work_limit(limit, function)
    except WorkStopped:
        raise ConstraintError(f"{what} is past the limit on compiling: over {limit / 1e6:.0f} MB of states") from None
    except RecursionError:
        raise ConstraintError(f"{what} nests too deeply") from None


class LRUCache(Generic[T]):
    """The values that were used last, up to a total size in bytes."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit, self._size = limit_bytes, 0
        self._entries: collections.OrderedDict[Hashable, tuple[T, int]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> T:
        with self._lock:
            if key not in self._entries and size <= self._limit:
                self._size += size
                self._entries[key] = value, size
            self._shrink(self._limit)
        return value

    def cache_clear(self) -> None:
        """When the cache budget runs out, only the oldest go. In time that frees the large terms that keys may hold."""
        with self._lock:
            self._shrink(self._size * 3 // 4)

    def _shrink(self, limit: int) -> None:
        while self._size > limit and self._entries:
            _, (_, freed) = self._entries.popitem(last=False)
            self._size -= freed
