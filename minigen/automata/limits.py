"""Limits on the work that a constraint may cause, and on the memory that it may hold."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from minigen.core.memo import meter
from minigen.errors import ConstraintError

MAX_BUILD_WORK = 22_000_000  # in units of about a byte of terms and tables
WORK_PER_CHARACTER, MAX_CHARACTERS = 400, 100_000  # more for reading a long source, which is linear

T = TypeVar("T")


class PastLimit(Exception):
    """A term will not look for its ending, which would be too large. The message names the limit."""


class Interruption(BaseException):
    """Raised by a listener to stop the work. No handler for errors may take it for one."""


def listening(listener: Callable[[int], None], function: Callable[[], T]) -> T:
    """Run a function, telling `listener` of each piece of work that it does."""
    previous = meter.listener
    try:
        meter.listener = listener
        result = function()
        meter.listener = previous  # also here, as Ctrl-C could strike at the very start of the `finally`
        return result
    finally:
        meter.listener = previous


def within_build_limit(function: Callable[[], T], what: str, source_size: int = 0, share: float = 1) -> T:
    """Refuse what takes too much work. Work is counted and not timed, so that a slow machine refuses no more."""
    left = limit = share * MAX_BUILD_WORK + WORK_PER_CHARACTER * min(source_size, MAX_CHARACTERS)

    def count(amount: int) -> None:
        nonlocal left
        left -= amount
        if left < 0:
            raise Interruption

    try:
        return listening(count, function)
    except Interruption:
        raise ConstraintError(f"{what} is past the limit on compiling: over {limit / 1e6:.0f} MB of states") from None
    except RecursionError:
        raise ConstraintError(f"{what} nests too deeply") from None


class Recent(Generic[T]):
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
        """When the allowance runs out, only the oldest go. In time that frees the large terms that keys may hold."""
        with self._lock:
            self._shrink(self._size * 3 // 4)

    def _shrink(self, limit: int) -> None:
        while self._size > limit and self._entries:
            _, (_, freed) = self._entries.popitem(last=False)
            self._size -= freed
