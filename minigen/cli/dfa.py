"""`minigen dfa`: the automaton of a constraint, as Mermaid or Graphviz text. These are the states that masks use."""

from argparse import Namespace
from collections.abc import Iterator

from minigen.automata.edges import edges
from minigen.automata.endings import ANY_BYTES
from minigen.automata.spelling import Spelled, Style, spelled
from minigen.cli import options
from minigen.core import charset
from minigen.core.charset import Charset
from minigen.core.terms import EPSILON, Cat, Term, cat
from minigen.errors import MinigenError

MAX_RANGES = 8  # in one label

Edge = tuple[int, str, int | None]  # a target of None lies beyond the cap


def run(arguments: Namespace) -> int:
    if arguments.max_states < 1:
        raise MinigenError("--max-states must be at least 1")
    if arguments.pattern is not None:
        arguments.regex = arguments.pattern
    constraint = options.request_options(arguments)["constraint"]
    states = [constraint._term]
    found: list[Edge] = []
    for number, state in enumerate(states):
        for label, target in _edges(state):
            if ANY_BYTES.of(target):
                if target not in states and len(states) < arguments.max_states:
                    states.append(target)
                found.append((number, label, states.index(target) if target in states else None))
    capped = any(target is None for _, _, target in found)
    print(*(_dot if arguments.format == "dot" else _mermaid)(states, found, capped), sep="\n")
    if capped:
        options.say(f"minigen: only the first {len(states)} states are drawn; --max-states raises the cap")
    return 0


def _edges(state: Term) -> Iterator[tuple[str, Term]]:
    """Inside a pattern or a string an edge is a whole character, however it is spelled. Elsewhere it is a byte."""
    head, tail = (state.head, state.tail) if isinstance(state, Cat) else (state, EPSILON)
    if isinstance(head, Spelled) and (head.style is not Style.UTF8 or tail is EPSILON):
        for symbols, rest in edges(head.text):
            yield _label(symbols, are_bytes=False), cat(spelled(rest, head.style), tail)
        if head.text.nullable and head.style is not Style.UTF8:
            yield 'closing "', tail
    else:
        yield from ((_label(symbols, are_bytes=True), target) for symbols, target in edges(state))


def _label(symbols: Charset, are_bytes: bool) -> str:
    def show(symbol: int) -> str:
        readable = chr(symbol).isprintable() and not (are_bytes and symbol > 127)
        return "␣" if symbol == 32 else chr(symbol) if readable else ascii(chr(symbol))[1:-1]

    if not are_bytes and symbols[-1] == charset.ANY[-1]:
        others = charset.complement(symbols)
        return f"not {_label(others, are_bytes)}" if others else "any"
    spans = [(start, stop - 1) for start, stop in charset.ranges(charset.union(symbols))]
    shown = [show(first) if first == last else f"{show(first)}-{show(last)}" for first, last in spans[:MAX_RANGES]]
    return " ".join(shown + ["…"] * (len(spans) > MAX_RANGES))


def _mermaid(states: list[Term], found: list[Edge], capped: bool) -> Iterator[str]:
    yield "flowchart LR"
    yield "    start([start]) --> s0"
    yield from (f"    s{n}((({n})))" if state.nullable else f"    s{n}(({n}))" for n, state in enumerate(states))
    yield from [f"    more[beyond {len(states)} states]"] * capped
    for source, label, target in found:
        safe = "".join(f"#{ord(character)};" if character in '"#&<>|`\\*_+;' else character for character in label)
        yield f'    s{source} -->|"{safe}"| {"more" if target is None else f"s{target}"}'


def _dot(states: list[Term], found: list[Edge], capped: bool) -> Iterator[str]:
    yield "digraph dfa {\n    rankdir=LR; node [shape=circle]; start [shape=point]; start -> 0;"
    yield from (f"    {number} [shape=doublecircle];" for number, state in enumerate(states) if state.nullable)
    yield from [f'    more [shape=box, label="beyond {len(states)} states"];'] * capped
    for source, label, target in found:
        safe = label.replace("\\", "\\\\").replace('"', '\\"')
        yield f'    {source} -> {"more" if target is None else target} [label="{safe}"];'
    yield "}"
