"""Checks that share no code with minigen: JSON under a schema, and a second, slow reading of GBNF."""

import functools
import json
import re
import sys
from fractions import Fraction

import jsonschema


def _multiple_of(validator, factor, instance, _):
    """In decimal, as the standard has it. `jsonschema` divides doubles, and so rejects 0.3 for 0.1."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(factor)):
        yield jsonschema.ValidationError(f"{instance} is not a multiple of {factor}")


def _without_duplicates(pairs):
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"a key appears twice in {pairs}")
    return dict(pairs)


def checker(schema):
    """A function from a text to what is wrong with it, or None."""
    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    if isinstance(schema, dict):  # or a $ref to the root would go back to the draft's own multipleOf
        schema = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    extended = jsonschema.validators.extend(draft, {"multipleOf": _multiple_of})
    validator = extended(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)

    def problem(text):
        try:
            value = json.loads(text, object_pairs_hook=_without_duplicates)
        except ValueError as error:
            return str(error)
        return next((error.message for error in validator.iter_errors(value)), None)

    return problem


def random_walk(guide, vocabulary, rng, steps):
    """Take random allowed tokens, then finish by the shortest way. Raises at a dead end."""
    state, tokens, ending = guide.start, [], None
    structural = [token for token, text in enumerate(vocabulary.tokens[:2000]) if set(text) & set(b'",]}')]
    while True:
        mask = bytes(guide.mask(state))
        assert 1 in mask, f"a dead end after {b''.join(vocabulary.tokens[token] for token in tokens)}"
        if len(tokens) < steps:
            # Left to chance, a walk would spend all of its steps inside the first string.
            closers = [token for token in structural if mask[token]] if rng.random() < 0.3 else []
            allowed = closers or [token for token, flag in enumerate(mask) if flag]
            token = rng.choice(allowed)
        else:
            if ending is None:
                ending = iter(guide._guide.fewest_tokens(state.completion.text()))
            token = next(ending, min(vocabulary.eos_ids))
            assert mask[token], f"the known ending is masked after {b''.join(vocabulary.tokens[t] for t in tokens)}"
        if token in vocabulary.eos_ids:
            text = b"".join(vocabulary.tokens[token] for token in tokens).decode()
            return text.removeprefix(" ") if vocabulary.strips_space else text
        state = guide.advance(state, token)
        tokens.append(token)


# GBNF: random derivations, and a recogniser

PIECE = re.compile(r'#[^\n]*|([\w-]+\s*::=|[\w-]+|"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*\]|\{[^}]*\}|\S)')
CHARACTER = re.compile(r"\\x..|\\u....|\\U........|\\.|.", re.DOTALL)
COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}


def _code(written):
    if len(written) > 2:
        return int(written[2:], 16)
    return ord({r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(written, written[-1]))


def _class(text):
    written, spans = CHARACTER.findall(text.removeprefix("^")), []
    while written:
        is_range = len(written) > 2 and written[1] == "-"
        spans.append((_code(written[0]), _code(written[2 * is_range])))
        del written[: 3 if is_range else 1]
    return "class", text.startswith("^"), tuple(spans)


def _choice(pieces):
    options = [[]]
    while pieces and pieces[0] != ")" and not pieces[0].endswith("::="):
        piece, parts = pieces.pop(0), options[-1]
        if piece == "|":
            options.append([])
        elif piece == "(":
            parts.append(_choice(pieces))
            pieces.pop(0)
        elif piece[0] in "*+?{":
            low, comma, high = COUNTS.get(piece, piece[1:-1]).replace(" ", "").partition(",")
            parts[-1] = "repeat", parts[-1], int(low), int(high) if high else None if comma else int(low)
        elif piece[0] == '"':
            parts.append(("text", "".join(chr(_code(written)) for written in CHARACTER.findall(piece[1:-1]))))
        else:
            parts.append(_class(piece[1:-1]) if piece[0] == "[" else _class("^") if piece == "." else ("rule", piece))
    return "choice", *(("sequence", *parts) for parts in options)


def _holds(node, code):
    return any(low <= code <= high for low, high in node[2]) != node[1]


class Reference:
    def __init__(self, source):
        pieces, self.rules = list(filter(None, PIECE.findall(source))), {}
        while pieces:
            name = pieces.pop(0).removesuffix("::=").strip()
            self.rules[name] = _choice(pieces)

    def derive(self, rng, size=300):
        """A random text, by rejecting derivations that take more than `size` steps."""
        while True:
            text, stack = "", [("rule", "root")]
            for _ in range(size):
                if not stack:
                    return text
                match node := stack.pop():
                    case "text", word:
                        text += word
                    case "class", _, spans:
                        near = [rng.randint(*span) for span in spans] + [ord(letter) for letter in "a1 *\n~é山🦀"]
                        text += chr(rng.choice([code for code in near if _holds(node, code)]))
                    case "rule", name:
                        stack.append(self.rules[name])
                    case "choice", *options:
                        stack.append(rng.choice(options))
                    case "sequence", *parts:
                        stack += reversed(parts)
                    case "repeat", body, low, high:
                        stack += [body] * min(low + rng.choice([0, 0, 1, 1, 3]), sys.maxsize if high is None else high)

    def matches(self, text):
        def after(node, starts):
            return frozenset().union(*(ends(node, start) for start in starts))

        @functools.cache
        def ends(node, at):
            """Where a match that starts at `at` can end."""
            match node:
                case "text", word:
                    return {at + len(word)} if text.startswith(word, at) else set()
                case "class", *_:
                    return {at + 1} if at < len(text) and _holds(node, ord(text[at])) else set()
                case "rule", name:
                    return ends(self.rules[name], at)
                case "choice", *options:
                    return set().union(*(ends(option, at) for option in options))
                case "sequence", *parts:
                    return functools.reduce(lambda starts, part: after(part, starts), parts, {at})
            _, body, low, high = node
            found = fresh = functools.reduce(lambda starts, _: after(body, starts), range(low), {at})
            for _ in range(len(text) if high is None else high - low):
                fresh = after(body, fresh) - found
                found = found | fresh
            return found

        for at in reversed(range(len(text))):  # from the right, so that the recursion stays shallow
            after(("choice", *self.rules.values()), [at])
        return len(text) in ends(("rule", "root"), 0)
