"""`engine.extract`: read the text, keep the values that stand in it, merge them, and leave out what does not fit."""

import json
from typing import Any

from minigen.constraint import JsonSchema
from minigen.core.errors import MinigenError, RequestError
from minigen.engine.request import FinishReason, Result, check_number
from minigen.extract import names, pruning
from minigen.extract.merging import absorb, tidy
from minigen.extract.nodes import Node
from minigen.extract.normalization import normalize
from minigen.extract.questions import (
    FIELDS_CHUNK,
    FIELDS_TASK,
    ITEMS_CHUNK,
    SHORT_TEXT,
    Example,
    Question,
    blank,
    first_questions,
    list_questions,
)
from minigen.extract.reader import ProgressCallback, Reader
from minigen.extract.shapes import Shape
from minigen.schema.classes import OWN_PATTERN

MIN_CHUNK_SIZE = 16
OWN_OPTIONS = {"constraint", "tools", "raw", "logprobs", "show_schema", "continue_final_message"}


def extract(
    engine: Any,
    text: str,
    schema: Any,
    instructions: str | None = None,
    quote: bool = True,
    chunk_size: int | None = None,
    progress: ProgressCallback | None = None,
    examples: Any = None,
    **options: Any,
) -> Result[Any]:
    """docs/extract.md describes the arguments and the result."""
    _check(text, instructions, quote, options)
    if chunk_size is not None:
        check_number("chunk_size", chunk_size, int, MIN_CHUNK_SIZE, 2**63)
    constraint = schema if isinstance(schema, JsonSchema) else JsonSchema(schema)
    reader = Reader(engine, text, options, progress)
    root = blank(Shape.of(constraint, quote), len(text))

    shown = _checked_examples(examples or (), constraint, root.shape)
    whole = Question(root, "", None, instructions or FIELDS_TASK, chunk_size or FIELDS_CHUNK, shown)
    lists = list(list_questions(whole._replace(task=instructions or "", size=chunk_size or ITEMS_CHUNK)))
    try:
        _fill(reader, whole, lists, chunk_size)
    except MinigenError:
        if not engine._batch.is_closed:
            raise
    is_incomplete = pruning.prune(root)
    return _result(reader, root, constraint, is_incomplete)


def _fill(reader: Reader, whole: Question, lists: list[Question], chunk_size: int | None) -> None:
    """`whole` asks for all of the value, and `lists` for each list in it."""
    of_strings = [question for question in lists if question.node.shape.item.is_only_quote]
    of_names = [question for question in of_strings if names.surely_asks_for_names(reader, question)]
    questions = first_questions(whole, lists, len(reader.text))
    if len(reader.text) > SHORT_TEXT:
        questions = [question for question in questions if question not in of_names]
    requests = [request for question in questions for request in reader.requests(question)]
    answers = list(reader.read(requests, is_optional=False))
    normalize(reader, [leaf for _, answer in answers for _, leaf in answer.leaves()])
    for request, answer in answers:
        absorb(request.question.node, answer, reader.text)
    tidy(whole.node, reader.text)
    for question in of_strings:
        names.search(reader, question, chunk_size, question in of_names)


def _check(text: Any, instructions: Any, quote: Any, options: dict[str, Any]) -> None:
    if not isinstance(text, str):
        raise RequestError(f"text must be a string, not {type(text).__name__}")
    if not isinstance(instructions, str | None):
        raise RequestError(f"instructions must be a string, not {type(instructions).__name__}")
    if not isinstance(quote, bool):
        raise RequestError(f"quote must be true or false, not {quote!r:.40}")
    if refused := OWN_OPTIONS.intersection(options):
        raise RequestError(f"extract writes its own prompts and constraints, so it takes no {min(refused)}")


def _checked_examples(examples: Any, constraint: JsonSchema, shape: Shape) -> tuple[Example, ...]:
    checked = []
    for index, example in enumerate(examples if isinstance(examples, list | tuple) else [None]):
        if not isinstance(example, list | tuple) or len(example) != 2 or not isinstance(example[0], str):
            raise RequestError("examples must be a list of pairs, each a text and its value")
        try:
            written = constraint._dump(example[1])
        except (TypeError, ValueError) as error:
            raise RequestError(f"the value of examples[{index}] is not JSON: {error}") from None
        if not shape.fits(written):
            raise RequestError(f"the value of examples[{index}] does not fit the schema: {written:.200}")
        checked.append(Example(example[0], json.loads(written)))
    return tuple(checked)


def _result(reader: Reader, root: Node, constraint: JsonSchema, is_incomplete: bool) -> Result[Any]:
    text, value, results = root.json(), None, reader.results
    if reader.engine._batch.is_closed:
        return Result(text, None, [], "cancelled")
    failures = (f"a chunk of the text could not be read: {result.error}" for result in results if result.error)
    problem = next(failures, None) or (None if root.fits else _what_is_lacking(root))
    if problem is None:
        try:
            value = constraint._parse(text)
        except Exception as error:  # a validator of the caller's may raise anything
            problem = f"{type(error).__name__}: {error}"
    reasons = {result.finish_reason for result in results}
    worst_first: dict[FinishReason, object] = {"error": problem, "length": "length" in reasons}
    worst_first |= {"incomplete": is_incomplete, "repetition": "repetition" in reasons, "stop": True}
    return Result(
        text,
        value,
        [token for result in results for token in result.tokens],
        next(filter(worst_first.get, worst_first)),
        error=problem,
        prompt_tokens=sum(result.prompt_tokens for result in results),
        cached_tokens=sum(result.cached_tokens for result in results),
        steps=sum(result.steps for result in results),
        spans={pointer: leaf.span for pointer, leaf in root.leaves() if leaf.span and not leaf.shape.is_judgement},
        dropped=pruning.dropped(reader.written, root),
    )


def _what_is_lacking(root: Node) -> str:
    pointer, node = pruning.blame(root)
    problem = f"the text has nothing that fits the schema at #{pointer}"
    if node.value is not None:
        problem += f"; what was found is {node.json():.200}"
    if "time" in str(node.shape.keywords.get("format")) and OWN_PATTERN not in node.shape.keywords:
        problem += "; this format demands a time zone"
    remedy = "lower minItems" if "minItems" in node.shape.keywords else "allow null there"
    return f"{problem}; {remedy}, or set x-quote to false to let the model write it freely"
