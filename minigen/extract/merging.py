"""Join the answers of the chunks into one, in the text's order and without repeats.

An item is compared only with those of the chunks that overlap its own, so the cost is linear in the text.
"""

import itertools
import json

from minigen.extract.chunks import Span, overlap
from minigen.extract.nodes import Node


def absorb(node: Node, later: Node, text: str) -> None:
    """Add what a later chunk found. A single value stays, unless only the later one stands in the text."""
    if later.value is None:
        return
    is_alike = node.shape.keywords == later.shape.keywords and type(node.value) is type(later.value)
    if is_alike and isinstance(node.value, dict):
        for key, field in later.value.items():
            if node.value.setdefault(key, field) is not field:
                absorb(node.value[key], field, text)
        declared = {key: node.value[key] for key in node.shape.fields if key in node.value}
        node.value, node.span = declared | node.value, node.span or later.span
    elif is_alike and isinstance(node.value, list) and not node.shape.prefix:
        node.value += later.value
    elif is_alike and node.is_quote and node.span and later.span and node.meets(later):  # a border may have cut either
        node.span = min(node.span[0], later.span[0]), max(node.span[1], later.span[1])
        node.value = later.value = text[slice(*node.span)]  # so that neither is reported as dropped
    elif node.value is None or (later.is_in_text and not node.is_in_text):
        node.shape, node.value, node.span = later.shape, later.value, later.span
    node.chunk = later.chunk  # an item then takes in no second one from that chunk


def tidy(node: Node, text: str, is_row: bool = False) -> None:
    """Put every list in the text's order, and make one item of those that are the same."""
    is_list = isinstance(node.value, list) and not node.shape.prefix
    if is_list:
        node.value = _in_order(_without_repeats([item for item in node.value if not item.is_empty], text))
    for child in node.children.values():
        tidy(child, text, is_row=is_list)
    is_of_names = not is_row and all(item.is_quote for item in node.children.values())  # a table's cells may be equal
    if is_list and (is_of_names or node.shape.keywords.get("uniqueItems")):
        first_of_equals: dict[str, Node] = {}
        for item in node.value:
            first_of_equals.setdefault(json.dumps(json.loads(item.json()), sort_keys=True), item)
        node.value = list(first_of_equals.values())


def _in_order(items: list[Node]) -> list[Node]:
    """An item that has no place in the text stays behind the one that the model wrote before it."""
    places: dict[Node, Span] = {}
    place = (0, 0)
    for item in items:
        spans = [item.span] if item.span else [leaf.span for _, leaf in item.leaves() if leaf.span]
        place = places[item] = min(spans, default=max(place, (item.chunk[0], item.chunk[0])))
    return sorted(items, key=places.__getitem__)


def _without_repeats(items: list[Node], text: str) -> list[Node]:
    kept: list[Node] = []
    nearby: list[Node] = []  # only these can be repeated, so the cost of an item does not grow with the list
    for item in items:
        nearby = [other for other in nearby if overlap(other.chunk, item.chunk)]
        if earlier := next((other for other in nearby if _is_same(item, other)), None):
            absorb(earlier, item, text)
        else:
            kept.append(item)
            nearby.append(item)
    return kept


def _is_same(item: Node, earlier: Node) -> bool:
    """Whether two items come from the same place. Equal values are not enough: an invoice may have two equal lines."""
    ours, theirs = dict(item.leaves(in_lists=False)), dict(earlier.leaves(in_lists=False))
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs and ours[key].span and theirs[key].span]
    # A quote tells its place best. A number such as 1 may have been found on any line.
    telling = [pair for pair in pairs if pair[0].is_quote] or pairs
    if item.chunk == earlier.chunk:  # the model wrote it twice
        return bool(pairs) and item.json() == earlier.json() and all(one.span == other.span for one, other in telling)
    if telling:  # both chunks hold it, though a border may have cut it in one
        differing = [(one, other) for one, other in pairs if one.value != other.value]  # two rows may share a quote
        return all(one.meets(other) for one, other in telling + differing)
    if item.is_in_text and earlier.is_in_text:  # a chunk begins below the heading of a nested list
        return any(one.meets(other) for (_, one), (_, other) in itertools.product(item.leaves(), earlier.leaves()))
    return item.json() == earlier.json()
