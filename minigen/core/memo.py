"""Remembering results, within one limit on memory.

The automaton is built by pure functions, so any result may be forgotten and computed again. All of their tables
draw on one allowance, and are emptied together when it runs out.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

LIMIT_BYTES = 24 << 20
ENTRY_BYTES = 120

Key = TypeVar("Key")
Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class Meter(threading.local):
    """A layer above may listen to the work that a thread does, in order to limit it or to pause it."""

    listener: Callable[[int], None] | None = None

    def work(self, amount: int) -> None:
        if self.listener:
            self.listener(amount)


class Allowance:
    def __init__(self) -> None:
        self._spent = 0
        self._due: list[Any] = []
        self._tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def watch(self, table: Any) -> None:
        """Call `table.cache_clear()` whenever the allowance runs out."""
        self._tables[id(table)] = table

    def spend(self, size: int) -> None:
        if meter.listener:
            meter.listener(size)
        self._spent += size
        if self._spent > LIMIT_BYTES:
            self._spent, self._due = 0, self._tables.valuerefs()
        if self._due:  # one table at a time, since freeing them all would be a long pause
            with contextlib.suppress(IndexError):  # another thread took the last one
                reference = self._due.pop()
                if (table := reference()) is not None:
                    table.cache_clear()


meter = Meter()
allowance = Allowance()


def memo(function: Function) -> Function:
    """Like `functools.cache`, within the allowance."""

    @functools.cache
    def remembered(*arguments: Any) -> Any:
        allowance.spend(ENTRY_BYTES)
        return function(*arguments)

    allowance.watch(remembered)
    return cast(Function, remembered)


class Table(dict[Key, Value]):
    """A dictionary that computes what it lacks, within the allowance."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self.compute = compute
        allowance.watch(self)

    def __missing__(self, key: Key) -> Value:
        allowance.spend(ENTRY_BYTES)
        value = self[key] = self.compute(key)
        return value

    cache_clear = dict.clear


def tabled(function: Callable[[Key], Value]) -> Callable[[Key], Value]:
    """A `memo` for one argument. It makes no tuple for each entry, and millions of those slow the cycle collector."""
    return Table(function).__getitem__
