"""A closer search for a list of names, such as people or protocols. A list of sentences needs none.

Asked for all the names in a page, a small model lists a few. It finds most of them in chunks of a few lines, after some
examples. But given a chunk that has none, it lists something else. So each is read again by itself, as a check.

Measured on Granite 4.0 350M, the search raises F1 from 0.28 to 0.53 on articles, and from 0.47 to 0.63 on lists. In
11,000 tokens that name six associations, the check takes the false items from 320 to 3.
"""

import contextlib
import re
from dataclasses import replace

from minigen.core.errors import RequestError
from minigen.extract.chunks import overlap
from minigen.extract.merging import absorb, tidy
from minigen.extract.nodes import Node
from minigen.extract.questions import RESULTS, SHORT_TEXT, Example, Query, Question, listing
from minigen.extract.reader import ChunkRequest, Reader

LIKELY = 0.5
ENOUGH = 3  # names that are likely even alone. With fewer, they may be film titles, which only their sentence shows.
SURELY_NAMES = 0.7  # Granite gave over this for each of 14 kinds of name, and under it for each of 12 of sentence
NAMES_CHUNK = 250  # characters
STARTS_PASSAGE = re.compile(r"(?:\A|[\n。！？]|[.!?:]\s)[\W\d]*\Z")  # a bullet or a number may come first
ENDS_PASSAGE = re.compile(r"[^\w\n]*(?:\n|\Z)|(?<=[.!?。！？])|[.!?](?!\w)|[。！？]")
PASSAGE_WORDS = 4  # few names have as many
COPY = "\nCopy each value word for word from the text. If there are none, give an empty list."
_EXAMPLES = {
    "ships": (
        "Captain Ruiz took the Pride of the North to Oslo for Baltic Freight.\n"
        "load the timber on our old sea lark barge at noon\nHas Morning Star II docked at Pier Nine?",
        ["Pride of the North", "sea lark", "Morning Star II"],
    ),
    "rivers": ("Tom flew over Lake Garda in May.\nThe Grand Hotel in Verona was full.", []),
    "metals": (
        "The frame is made of oak and brass.\nWe left on Monday.\nAnna prefers sterling silver to glass.",
        ["brass", "sterling silver"],
    ),
    "people": ("Send the Atlas report to Norvik Steel.\nIs Hartley House open today?", []),
    "diseases": (
        "Dr. Amin treats gout at Elm Park Clinic.\nShe gave Tylenol to a boy with scarlet fever from Leeds.",
        ["gout", "scarlet fever"],
    ),
}
EXAMPLES = tuple(Example(text, found, listing(name)) for name, (text, found) in _EXAMPLES.items())


KINDS = {"ships": "name", "promises": "sentence", "metals": "name", "directions": "sentence", "diseases": "name"}
KINDS |= {"objections": "sentence"}
KIND = Query("kind", "Is each of these a name, or a sentence?", {listing(name): kind for name, kind in KINDS.items()})


def surely_asks_for_names(reader: Reader, question: Question) -> bool:
    """The answer alone cannot show this: asked for the cities in 20 lines, a model sometimes copies the 20 lines."""
    labels = ['{"kind": "name"}', '{"kind": "sentence"}']
    with contextlib.suppress(RequestError):  # the context is too small
        return reader.engine.classify(reader.prompt(KIND, question.task), labels)[labels[0]] > SURELY_NAMES
    return False


def search(reader: Reader, question: Question, size: int | None, is_of_names: bool) -> None:
    """`question.node` has the items of the first answer, and gets the result."""
    node, text, first = question.node, reader.text, list(question.node.value)
    if not is_of_names and 2 * sum(_is_passage(item, text) for item in first) > len(first):
        return
    closer = question._replace(key=RESULTS, size=size or NAMES_CHUNK, note=COPY)
    if reader.size_of(closer._replace(examples=EXAMPLES)) < reader.engine.context // 2:
        closer = closer._replace(examples=question.examples or EXAMPLES)
    requests = reader.requests(closer, by_paragraph=True)
    if len(text) > SHORT_TEXT:  # a chunk of a long text may lack true names at any size, so it vouches for nothing
        first = []
    if first:  # where the model, with all of the text in view, passed over a chunk, that seldom has a name
        requests = [request for request in requests if any(overlap(request.chunk, item.place) for item in first)]

    node.value = []
    for _, answer in reader.read(requests):
        absorb(node, answer, text)
    tidy(node, text)
    if len(node.value) > ENOUGH:
        _check_alone(reader, requests[0], node.value, first)
    node.value += [item for item in first if item.likelihood >= LIKELY and not any(map(item.meets, node.value))]
    tidy(node, text)


def _check_alone(reader: Reader, request: ChunkRequest, items: list[Node], first: list[Node]) -> None:
    """Drop each item that the model does not list when that is the whole text, unless the first answer had it too."""
    item_of = {replace(request, chunk=item.place): item for item in items}
    alone: dict[Node, float] = {}  # the likelihood of each that is listed again
    for each, answer in reader.read(list(item_of)):
        if likelihoods := [listed.likelihood for listed in answer.value if listed.span]:
            alone[item_of[each]] = max(likelihoods)
    if sum(likelihood >= LIKELY for likelihood in alone.values()) < ENOUGH:
        return
    for item in items:
        is_recognised = item in alone and max(alone[item], item.likelihood) >= LIKELY
        if not is_recognised and not any(map(item.meets, first)):
            item.drop("read by itself, the model does not take it for one")


def _is_passage(item: Node, text: str) -> bool:
    """Whether an item is a line or a sentence, or the first several words of one."""
    start, end = item.place
    is_long = ENDS_PASSAGE.match(text, end) or len(item.value.split()) >= PASSAGE_WORDS
    return bool(is_long and STARTS_PASSAGE.search(text[max(start - 20, 0) : start]))
