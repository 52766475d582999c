"""A second, slow reading of GBNF that shares no code with minigen's: random derivations, and a recogniser."""

import functools
import re
import sys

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
