"""Refusing a caller's dicts and lists before they are written out as JSON.

One object may stand in them many times. After `s = {"a": s, "b": s}` forty times over, they take a few kilobytes of
memory, and their JSON takes terabytes. So each object is visited once for each level, with how often it stands there.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

MAX_JSON_BYTES = 8 << 20


def too_large(value: Any, max_depth: int) -> str | None:
    """The limit that a value is surely past, in words."""
    level, copies, size = {id(value): value}, Counter([id(value)]), 0
    for _ in range(max_depth + 1):
        inner, inner_copies = {}, Counter[int]()
        for identity, item in level.items():
            members = [*item, *item.values()] if isinstance(item, Mapping) else item
            size += copies[identity] * (len(item) + 2 if isinstance(item, str) else 2)
            for member in members if isinstance(members, list | tuple) else ():
                inner[id(member)] = member
                inner_copies[id(member)] += copies[identity]
        if size > MAX_JSON_BYTES:
            return f"is past the limit of {MAX_JSON_BYTES} bytes as JSON"
        if not inner:
            return None
        level, copies = inner, inner_copies
    return f"nests too deeply; it may be {max_depth} deep at most"
