"""Remembering results, within one limit on memory.

The automaton is built by pure functions, so any result may be forgotten and computed again. All of their tables
draw on one cache budget, and are emptied together when it runs out. The bytes that they take are also the measure
by which a layer above limits their work.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

LIMIT_BYTES = 24 << 20
ENTRY_BYTES = 120

Key = TypeVar("Key")
Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class WorkMeter(threading.local):
    check: Callable[[int], None] | None = None  # is told of what this thread spends, and may raise to stop it


class CacheBudget:
    def __init__(self) -> None:
        self.spent = 0
        self._tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def watch(self, table: Any) -> None:
        """Call `table.cache_clear()` whenever the budget runs out."""
        self._tables[id(table)] = table

    def spend(self, size: int) -> None:
        if meter.check:
            meter.check(size)
        self.spent += size
        if self.spent > LIMIT_BYTES:
            self.clear()

    def clear(self) -> None:
        self.spent = 0
        for reference in reversed(self._tables.valuerefs()):  # the registry of terms last, once they are freed
            if (table := reference()) is not None:
                table.cache_clear()


meter = WorkMeter()
cache_budget = CacheBudget()


def paid_for(result: Value) -> Value:
    cache_budget.spend(ENTRY_BYTES + sys.getsizeof(result))
    return result


class MemoTable(dict[Key, Value]):
    """A dictionary that computes what it lacks, within the budget."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self.compute = compute
        cache_budget.watch(self)

    def __missing__(self, key: Key) -> Value:
        value = self[key] = paid_for(self.compute(key))
        return value

    cache_clear = dict.clear


def memo(function: Function) -> Function:
    """Like `functools.cache`, within the budget."""
    if function.__code__.co_argcount == 1:  # a table makes no tuple for each entry, and millions slow the collector
        return cast(Function, MemoTable(function).__getitem__)
    remembered = functools.cache(lambda *arguments: paid_for(function(*arguments)))
    cache_budget.watch(remembered)
    return cast(Function, remembered)
