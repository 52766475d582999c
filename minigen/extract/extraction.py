"""`engine.extract`: read the text in chunks, keep what stands in it, merge, and ask again for what the schema lacks."""

import contextlib
from typing import Any

from minigen.constraint import JsonSchema
from minigen.core.errors import MinigenError, RequestError
from minigen.engine.request import FinishReason, Result, check_number
from minigen.extract import asking_again
from minigen.extract.asking_again import PASSAGE
from minigen.extract.chunks import Span
from minigen.extract.merging import absorb, tidy, trim
from minigen.extract.nodes import Node, pointer_step
from minigen.extract.questions import FIELDS_TASK, Question, allowed, blank, questions
from minigen.extract.reader import ChunkEngine, ProgressCallback, Reader, Reading
from minigen.extract.settling import settle
from minigen.extract.shapes import Shape
from minigen.extract.verification import drop_strays

MIN_CHUNK_SIZE = 16
WAYS_ON = "allow null there, or set x-quote to false to let the model write it freely"
OWN_OPTIONS = {"constraint", "tools", "raw", "logprobs", "show_schema", "continue_final_message"}


def extract(
    engine: ChunkEngine,
    text: str,
    schema: Any,
    instructions: str | None = None,
    quote: bool = True,
    chunk_size: int | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> Result[Any]:
    """docs/extract.md describes the arguments and the result."""
    _check(text, instructions, quote, options)
    if chunk_size is not None:
        check_number("chunk_size", chunk_size, int, MIN_CHUNK_SIZE, 2**63)
    constraint = schema if isinstance(schema, JsonSchema) else JsonSchema(schema)
    reader = Reader(engine, text, options, progress)
    root = blank(Shape.of(constraint, quote), len(text))

    readings = [
        reading for question in questions(root, instructions, chunk_size) for reading in _readings(reader, question)
    ]
    for reading, answer in _settled(reader, readings, is_optional=False):
        absorb(reading.question.node, answer, text)
    tidy(root, text)
    for reading in {reading.question: reading for reading in readings}.values():
        drop_strays(reader, reading)
    trim(root)
    task, size = instructions or FIELDS_TASK, min(chunk_size or PASSAGE, PASSAGE)
    problem = _failure(reader) or _point_again(reader, root, task, size) or _ask_again(reader, root, task, size)
    reader.report()
    return _result(reader, root, constraint, problem)


def _check(text: Any, instructions: Any, quote: Any, options: dict[str, Any]) -> None:
    if not isinstance(text, str):
        raise RequestError(f"text must be a string, not {type(text).__name__}")
    if not isinstance(instructions, str | None):
        raise RequestError(f"instructions must be a string, not {type(instructions).__name__}")
    if not isinstance(quote, bool):
        raise RequestError(f"quote must be true or false, not {quote!r:.40}")
    if taken := OWN_OPTIONS.intersection(options):
        raise RequestError(f"extract writes its own prompts and constraints, so it takes no {min(taken)}")


def _readings(reader: Reader, question: Question) -> list[Reading]:
    if question.has_examples and reader.size_of(question) > reader.engine.context // 2:
        question = question._replace(has_examples=False)
    shape, chunks = question.node.shape, reader.chunks(question, (0, len(reader.text)))
    constraint = shape.constraint(question.wrapped(allowed(shape, question.skips_lists, is_partial=len(chunks) > 1)))
    return [Reading(question, chunk, constraint) for chunk in chunks if reader.text[slice(*chunk)].strip()]


def _settled(reader: Reader, readings: list[Reading], is_optional: bool = True) -> list[tuple[Reading, Node]]:
    answers = list(reader.read(readings, is_optional))
    settle(reader, [leaf for _, answer in answers for _, leaf in answer.leaves()])
    return answers


def _passage(reader: Reader, question: Question, within: Span) -> Span:
    with contextlib.suppress(MinigenError):  # the context has no room, so the question will be passed over
        return asking_again.best_passage(reader.text, reader.chunks(question, within) or [within], question)
    return within


def _point_again(reader: Reader, root: Node, task: str, size: int) -> str | None:
    """Ask for each lacking figure by itself. Returns the reason if a required one is still not found."""
    readings = []
    for node, pointer, within in asking_again.lacking_figures(root, (0, len(reader.text))):
        question = Question(node, pointer.rpartition("/")[2] or node.shape.figure, task, size)
        if reader.text[slice(*within)].strip():
            constraint = node.shape.constraint(question.wrapped(allowed(node.shape, False, False)))
            readings.append(Reading(question, _passage(reader, question, within), constraint))
        node.value = None
    for reading, answer in _settled(reader, readings):
        if not answer.is_missing:
            absorb(reading.question.node, answer, reader.text)
    for node, pointer, _ in asking_again.lacking_figures(root, (0, len(reader.text))):
        needs_zone = "time" in node.shape.keywords.get("format", "")
        what = node.shape.figure + (" with a time zone, which this format demands," if needs_zone else "")
        return _failure(reader) or f"the text states no {what} that fits the schema at #{pointer}; {WAYS_ON}"
    return _failure(reader)


def _ask_again(reader: Reader, root: Node, task: str, size: int) -> str | None:
    """Returns the reason if the value cannot be made to fit."""
    tried: set[Node] = set()
    while misfits := asking_again.misfits(root):
        readings = []
        for node, path in misfits:
            place = "".join(map(pointer_step, path))
            if not reader.text.strip():  # even a label would be made up
                return f"the text is empty, so it has nothing that fits the schema at #{place}"
            question = Question(
                node, "_".join(step for step in path if isinstance(step, str)), task, size, is_final=True
            )
            within = node.chunk if path and isinstance(path[-1], int) else (0, len(reader.text))
            passage = _passage(reader, question, within)
            constraint = asking_again.constraint_for(question, reader.text[slice(*passage)])
            if constraint is None or node in tried:
                ways_on = f"lower minItems, {WAYS_ON}" if "minItems" in node.shape.keywords else WAYS_ON
                found = f"what was found is {node.json():.200}"
                return f"the text has nothing that fits the schema at #{place}; {found}; {ways_on}"
            tried.add(node)
            readings.append(Reading(question, passage, constraint))
        for reading, answer in _settled(reader, readings):
            asking_again.refill(reading.question.node, answer)
        if failure := _failure(reader):
            return failure
    return None


def _failure(reader: Reader) -> str | None:
    errors = (result.error for result in reader.results if result.error)
    return next((f"a chunk of the text could not be read: {error}" for error in errors), None)


def _result(reader: Reader, root: Node, constraint: JsonSchema, problem: str | None) -> Result[Any]:
    text, value, results = root.json(), None, reader.results
    if reader.engine._is_closed:
        return Result(text, None, [], "cancelled")
    if problem is None and not constraint.matches(text):
        problem = f"what was found does not fit the schema: {text:.200}"
    if problem is None:
        try:
            value = constraint._parse(text)
        except Exception as error:  # a validator of the caller's may raise anything
            problem = f"{type(error).__name__}: {error}"
    reasons = {result.finish_reason for result in results} | ({"error"} if problem else set())
    worst_first: list[FinishReason] = ["error", "length", "repetition"]
    return Result(
        text,
        value,
        [token for result in results for token in result.tokens],
        next((reason for reason in worst_first if reason in reasons), "stop"),
        error=problem,
        prompt_tokens=sum(result.prompt_tokens for result in results),
        cached_tokens=sum(result.cached_tokens for result in results),
        steps=sum(result.steps for result in results),
        spans={pointer: leaf.span for pointer, leaf in root.leaves() if leaf.span and (leaf.is_quote or leaf.figure)},
    )
