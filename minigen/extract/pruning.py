"""Make the merged value fit its schema by leaving parts out, never by adding any, and account for all that is lost.

A part that does not fit takes with it the smallest item or optional field that holds it. So one bad row costs that row.
"""

import re

from minigen.engine.request import Dropped
from minigen.extract.nodes import Node
from minigen.schema.document import pointer_step


def prune(node: Node) -> bool:
    """Returns whether an item that stands in the text was left out."""
    is_incomplete = True in [prune(child) for child in node.children.values()]
    if isinstance(node.value, list) and not node.shape.prefix:
        most, kept = node.shape.keywords.get("maxItems", len(node.value)), list[Node]()
        for item in node.value:
            if item.is_made_up:
                item.drop("its item is not in the text")
            elif len(kept) < most and item.fits:
                kept.append(item)
            else:
                is_incomplete = True
                item.drop("its item does not fit the schema" if len(kept) < most else "its item is past maxItems")
        node.value = kept
    for key, field in node.value.items() if isinstance(node.value, dict) else ():
        is_optional = field.value is not None and node.shape.may_lack(key)
        if is_optional and ((isinstance(field.value, dict) and field.is_made_up) or not field.fits):
            is_incomplete |= isinstance(field.value, list) and field.is_in_text  # it is short of minItems, say
            field.drop("it does not fit the schema, or the object or list around it does not")
    return is_incomplete


def blame(node: Node, pointer: str = "") -> tuple[str, Node]:
    """The first of the smallest parts that keep a value from fitting, with its pointer."""
    for step, child in node.children.items():
        if not child.fits and not (child.value is None and node.shape.may_lack(step)):
            return blame(child, pointer + pointer_step(step))
    return pointer, node


def dropped(written: list[tuple[str, Node]], root: Node) -> list[Dropped]:
    """Of all the leaves that the model wrote, those that the result lacks. Nothing can be lost past this."""

    def identity(pointer: str, leaf: Node) -> tuple[str, object]:
        return re.sub(r"/\d+(?=/|$)", "/", pointer), leaf.value  # an item may have moved in its list

    kept = {identity(pointer, leaf) for pointer, leaf in root.leaves() if leaf.value is not None}
    reasons = {}  # of a value that was written twice, the later answer says more
    for pointer, leaf in written:
        if leaf.written is not None and identity(pointer, leaf) not in kept:
            reasons[pointer, leaf.written] = leaf.problem or "another answer of the model took its place"
    return [Dropped(*lost, reason) for lost, reason in reasons.items()]
