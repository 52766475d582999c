"""A Llama engine in one file, whose answers always match a regular expression. course/README.md says how to run it.

In the shapes, T counts the tokens of a forward pass, V the tokens of the vocabulary, and S the states of the DFA.
"""

import contextlib
import ctypes
import functools
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Both of these must come before MLX is imported. Some GPUs would round float32 products to fewer digits. On Linux,
# MLX's own routine for products is many times slower than OpenBLAS, which it uses if that is loaded already.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
with contextlib.suppress(OSError):
    ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)

import mlx.core as mx  # noqa: E402
import tokenizers  # noqa: E402


# ==== Step 1. Tokens and bytes ========================================================================================
def token_bytes(tokenizer_json: dict, size: int) -> list[bytes]:
    """Step 1. The bytes of each token id below `size`. A special token, or an id that has no token, gets b"".

    tokenizer_json["model"]["vocab"] maps each token's spelling to its id. A spelling has one letter for each byte.
    The bytes 33-126, 161-172 and 174-255 are spelled chr(byte), and the other 68 are chr(256), chr(257) and so on.
    Each entry of tokenizer_json["added_tokens"] has an "id", its plain text as "content", and whether it is "special".
    """
    raise NotImplementedError("step 1: write token_bytes")


class Model(NamedTuple):
    config: dict  # config.json
    weights: dict[str, mx.array]  # by name, such as "layers.0.mlp.up_proj"; a matrix is [outputs, inputs]
    vocabulary: list[bytes]
    end_tokens: list[int]
    encode: Callable[[str], list[int]]


# Other models have other values here, and this engine would run them wrongly.
PLAIN_LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_parameters": None,
    "rope_interleaved": False,
    "rope_traditional": False,
    "layer_types": None,
    "sliding_window": None,
    "quantization": None,
    "quantization_config": None,
}


def load(folder: Path) -> Model:
    config = read_config(folder / "config.json")
    tokenizer_json = json.loads((folder / "tokenizer.json").read_bytes())
    decoder = tokenizer_json["decoder"] or {}
    if decoder.get("type") != "ByteLevel":
        raise ValueError("this engine reads only a byte-level tokenizer, and tokenizer.json holds another kind")
    end_tokens = config["eos_token_id"]
    return Model(
        config=config,
        weights=read_weights(folder / "model.safetensors"),
        vocabulary=token_bytes(tokenizer_json, config["vocab_size"]),
        end_tokens=end_tokens if isinstance(end_tokens, list) else [end_tokens],
        encode=read_encoder(folder / "tokenizer.json"),
    )


def read_config(path: Path) -> dict:
    config = json.loads(path.read_bytes())
    for key, plain in PLAIN_LLAMA.items():
        if config.get(key, plain) != plain:
            raise ValueError(f"this engine runs only a plain Llama, but config.json has {key} = {config[key]}")
    config.setdefault("rope_theta", 10_000)
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config


def read_weights(path: Path) -> dict[str, mx.array]:
    if not path.exists():
        raise ValueError(f"this engine reads its weights from one file, but there is no {path}")
    weights = {}
    for name, array in mx.load(str(path)).items():
        short_name = name.removeprefix("model.").removesuffix(".weight")
        weights[short_name] = array.astype(mx.float32)
    weights.setdefault("lm_head", weights["embed_tokens"])  # small models use one matrix for both
    return weights


def read_encoder(path: Path) -> Callable[[str], list[int]]:
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # version 1 of the library needs this
        tokenizer = tokenizer.compile()
    return lambda text: list(tokenizer.encode(text).ids)


# ==== Step 2. Attention ===============================================================================================
def attention(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Step 2. Causal attention of q [T, heads, head_dim] to k and v [keys, kv_heads, head_dim]. Returns q's shape.

    The queries are those of the last T of the keys' tokens. Neighbouring heads share their keys and values: of 4
    heads and 2 kv_heads, heads 0 and 1 use kv_head 0.
    """
    raise NotImplementedError("step 2: write attention")


# ==== Step 3. The forward pass ========================================================================================
# Given a layer's number and the new tokens' q, k and v, this mixes values as `attention` does. Step 4 adds a cache.
Attend = Callable[[int, mx.array, mx.array, mx.array], mx.array]


def attend_without_cache(number: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return attention(q, k, v)


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """Step 3. Divide each row of x [T, hidden] by the root of (its mean square + eps). Multiply by weight [hidden]."""
    raise NotImplementedError("step 3: write rms_norm")


def rope(x: mx.array, positions: mx.array, theta: float) -> mx.array:
    """Step 3. Rotate the pairs of x [T, heads, head_dim] by their token's position, from positions [T].

    With half = head_dim / 2, pair i is places i and i + half, and its angle is position / theta ** (i / half).
    """
    raise NotImplementedError("step 3: write rope")


def mlp(x: mx.array, gate_proj: mx.array, up_proj: mx.array, down_proj: mx.array) -> mx.array:
    """Step 3. SwiGLU for x [T, hidden]. gate_proj and up_proj are [wide, hidden], and down_proj is [hidden, wide]."""
    raise NotImplementedError("step 3: write mlp")


def layer(model: Model, number: int, x: mx.array, positions: mx.array, attend: Attend) -> mx.array:
    """Step 3. The residual stream x [T, hidden] after one layer. Call attend(number, q, k, v), and not `attention`.

    The weights have names such as f"layers.{number}.self_attn.o_proj", which chapter 3 lists in full. model.config
    has "head_dim", "rms_norm_eps" and "rope_theta".
    """
    raise NotImplementedError("step 3: write layer")


def forward(model: Model, tokens: mx.array, positions: mx.array, attend: Attend) -> mx.array:
    """Step 3. The logits [T, V] after each of tokens [T].

    The weights are "embed_tokens" [V, hidden], then config["num_hidden_layers"] layers, "norm", and "lm_head".
    """
    raise NotImplementedError("step 3: write forward")


# ==== Step 4. The KV cache ============================================================================================
@dataclass
class KVCache:
    length: int = 0  # how many tokens it holds
    layers: dict[int, tuple[mx.array, mx.array]] = field(default_factory=dict)  # k and v: [length, kv_heads, head_dim]

    def attend(self, number: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        """Step 4. Add k and v to what self.layers has for this layer, and attend to it all. Leave `length` alone."""
        raise NotImplementedError("step 4: write attend")


def next_logits(model: Model, caches: list[KVCache], texts: list[list[int]]) -> mx.array:
    """Step 4. The logits [texts, V] after the last token of each text, from one forward pass for them all.

    Each cache holds the start of its text, so feed only the rest, and then update its length. Lay the texts' new
    tokens end to end. Only attention must keep them apart.
    """
    raise NotImplementedError("step 4: write next_logits")


# ==== Step 5. Sampling ================================================================================================
def sample(logits: mx.array, temperature: float, top_k: float, top_p: float, seed: int) -> mx.array:
    """Step 5. Draw a token, as an array of shape [], from logits [V], some of which may be minus infinity.

    A temperature of 0 takes the best. Otherwise divide by it, keep the top_k best tokens, and of those the fewest best
    whose probabilities, among what is left, add up to at least top_p. top_p is above 0. top_k and top_p may each
    be math.inf, which keeps all. Draw with mx.random.categorical(scores, key=mx.random.key(seed)).
    """
    raise NotImplementedError("step 5: write sample")


# ==== Step 6. Derivatives =============================================================================================
# A term is a regular expression over bytes, as a value: equal terms are one state of the DFA.
class Bytes(NamedTuple):
    allowed: frozenset[int]  # matches any one of these bytes


class Cat(NamedTuple):
    head: "Term"
    tail: "Term"


class Or(NamedTuple):
    options: frozenset["Term"]


class Repeat(NamedTuple):
    body: "Term"
    low: int
    high: float  # may be math.inf


Term = Bytes | Cat | Or | Repeat
EMPTY = Or(frozenset())  # ∅, which matches nothing
EPSILON = Repeat(EMPTY, 0, 0)  # ε, which matches only the empty text


# Build terms with these three. They simplify, or the derivatives of a repeat would grow for ever.
def cat(head: Term, tail: Term) -> Term:
    if EMPTY in (head, tail):
        return EMPTY
    if head == EPSILON:
        return tail
    if tail == EPSILON:
        return head
    return Cat(head, tail)


def any_of(*terms: Term) -> Term:
    options = set()
    for term in terms:
        options |= term.options if isinstance(term, Or) else {term}
    return options.pop() if len(options) == 1 else Or(frozenset(options))


def repeat(body: Term, low: int, high: float) -> Term:
    return EPSILON if high <= 0 else Repeat(body, low, high)


def nullable(term: Term) -> bool:
    """Step 6. Whether the term matches the empty text."""
    raise NotImplementedError("step 6: write nullable")


@functools.cache
def derive(term: Term, byte: int) -> Term:
    """Step 6. What the rest of a text must match, if the text starts with this byte and must match the term."""
    raise NotImplementedError("step 6: write derive")


def byte_ranges(*ranges: tuple[int, int]) -> Term:
    """A byte from each range, one after another. Both ends of a range belong to it."""
    term = EPSILON
    for first, last in reversed(ranges):
        term = cat(Bytes(frozenset(range(first, last + 1))), term)
    return term


# Every character beyond ASCII, as UTF-8 writes it: a first byte that gives its length, and one to three more.
MORE = (0x80, 0xBF)
BEYOND_ASCII = any_of(
    byte_ranges((0xC2, 0xDF), MORE),
    byte_ranges((0xE0, 0xE0), (0xA0, 0xBF), MORE),
    byte_ranges((0xE1, 0xEC), MORE, MORE),
    byte_ranges((0xED, 0xED), (0x80, 0x9F), MORE),
    byte_ranges((0xEE, 0xEF), MORE, MORE),
    byte_ranges((0xF0, 0xF0), (0x90, 0xBF), MORE, MORE),
    byte_ranges((0xF1, 0xF3), MORE, MORE, MORE),
    byte_ranges((0xF4, 0xF4), (0x80, 0x8F), MORE, MORE),
)

# The ways to write one character in a pattern. What is not here is refused.
PUNCTUATION = r"[ -/:-@\[-`{-~]"
ESCAPE = rf"\\(?:[dwsDWSnrt]|x[0-7][0-9a-fA-F]|{PUNCTUATION})"  # \d, \n, \x1f or \.
PLAIN_MEMBER = r"[^\\\]\x80-\U0010ffff]"  # any ASCII character but \ and ]
CLASS = rf"\[\^?+(?:{ESCAPE}|{PLAIN_MEMBER})+\]"  # [a-z_] or [^"]
LITERAL = r"[^\\^$*+?()\[{|]"  # a, é or the dot, which `re` reads as any character but a line break
SIGNS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}


class Parser:
    """Recursive descent: a pattern is a choice of sequences of repeats of atoms, and an atom may be a pattern again."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.at = 0  # how much of it has been read

    def take(self, syntax: str) -> re.Match[str] | None:
        """If this comes next, move past it."""
        found = re.compile(syntax).match(self.pattern, self.at)
        if found:
            self.at = found.end()
        return found

    def choice(self) -> Term:
        options = [self.sequence()]
        while self.take(r"\|"):
            options.append(self.sequence())
        return any_of(*options)

    def sequence(self) -> Term:
        if self.at == len(self.pattern) or self.pattern[self.at] in "|)":
            return EPSILON
        head = self.repeated()
        return cat(head, self.sequence())

    def repeated(self) -> Term:
        term = self.atom()
        if found := self.take(r"[*+?]"):
            low, high = SIGNS[found[0]]
            return repeat(term, low, high)
        if found := self.take(r"\{([0-9]+)\}"):
            return repeat(term, int(found[1]), int(found[1]))
        if found := self.take(r"\{([0-9]+),([0-9]*)\}"):
            high = int(found[2]) if found[2] else math.inf
            return repeat(term, int(found[1]), high)
        return term

    def atom(self) -> Term:
        if self.take(r"\(\?:") or self.take(r"\((?!\?)"):
            group = self.choice()
            self.take(r"\)")
            return group
        if found := self.take(ESCAPE) or self.take(CLASS) or self.take(LITERAL):
            return one_character(found[0])
        unknown = self.pattern[self.at : self.at + 3]
        raise ValueError(f"this engine has no {unknown!r}, at column {self.at + 1} of the pattern")


def one_character(syntax: str) -> Term:
    """The bytes of any character that a literal, an escape, a class or the dot matches."""
    if not syntax.isascii():
        return byte_ranges(*[(byte, byte) for byte in syntax.encode()])
    matches = re.compile(syntax, re.ASCII).fullmatch  # `re` knows what a class such as [a-f\d] holds
    allowed = frozenset(byte for byte in range(128) if matches(chr(byte)))
    # The syntax names only ASCII characters, so it treats all the others alike, and one of them can stand for all.
    return any_of(Bytes(allowed) if allowed else EMPTY, BEYOND_ASCII if matches("é") else EMPTY)


def parse(pattern: str) -> Term:
    """The term for the texts in which re.fullmatch(pattern, text, re.ASCII) succeeds."""
    re.compile(pattern)  # raises an error that explains a malformed one, such as "(a" or "[z-a]"
    return Parser(pattern).choice()


# ==== Step 7. The DFA as an array =====================================================================================
DEAD, FREE = 0, 1  # the states of a text that cannot match, and of one that has no constraint
ANY_BYTES = Repeat(Bytes(frozenset(range(256))), 0, math.inf)  # the term of state FREE
MAX_STATES = 400


class DFA(NamedTuple):
    table: mx.array  # [S, 256]: the state after each byte
    accepting: mx.array  # [S]: whether the text so far is a match
    starts: list[int]  # the state of each term that was compiled


def compile_dfa(terms: list[Term]) -> DFA:
    """Step 7. One DFA for all these terms: number each of their derivatives, and raise ValueError past MAX_STATES.

    State DEAD is EMPTY, and state FREE is ANY_BYTES. Equal terms are one state.
    """
    raise NotImplementedError("step 7: write compile_dfa")


def token_table(dfa: DFA, vocabulary: list[bytes], end_tokens: list[int]) -> mx.array:
    """Step 7. next_state [S, V]: the state after each whole token. Use gathers, not a Python loop for each state.

    An end token keeps an accepting state as it is, and leads from any other to DEAD. Other tokens without bytes lead
    to DEAD. From FREE, every token leads to FREE.
    """
    raise NotImplementedError("step 7: write token_table")


# ==== Step 8. Requests and the batch ==================================================================================
@dataclass
class Request:
    """All that changes about one answer. The constraint has no position, so any number of requests can share it."""

    prompt: list[int]
    state: int = FREE
    max_tokens: int = 32
    temperature: float = 0
    top_k: float = math.inf
    top_p: float = math.inf
    seed: int = 0
    answer: list[int] = field(default_factory=list)
    cache: KVCache = field(default_factory=KVCache)
    is_done: bool = False


def masks(next_state: mx.array, requests: list[Request]) -> mx.array:
    """Step 8. For each request, whether each token leads to a state other than DEAD: [requests, V], in one gather."""
    raise NotImplementedError("step 8: write masks")


def step(model: Model, next_state: mx.array, requests: list[Request], allowed: mx.array) -> None:
    """Step 8. Give each request one token that its row of allowed [requests, V] permits, and move its state on.

    Make one pass for all of them, by giving next_logits each whole text: prompt + answer. Make one gather for their
    next states. Each draw needs a seed of its own: abs(hash((request.seed, len(request.answer)))). A request is done
    after an end token, which is not added to its answer, or once its answer has max_tokens.
    """
    raise NotImplementedError("step 8: write step")


def run_batch(model: Model, next_state: mx.array, requests: list[Request]) -> None:
    """Each request leaves the batch when it is done. One that reaches max_tokens is cut off, until step 9."""
    while running := [request for request in requests if not request.is_done]:
        step(model, next_state, running, masks(next_state, running))


def text_of(model: Model, tokens: list[int]) -> bytes:
    return b"".join(model.vocabulary[token] for token in tokens)


# ==== Step 9. The budget ==============================================================================================
def distances(next_state: mx.array, accepting: mx.array) -> mx.array:
    """Step 9. For each state [S], the fewest tokens that lead to an accepting one, as floats: infinity if none do."""
    raise NotImplementedError("step 9: write distances")


def masks_in_budget(next_state: mx.array, distance: mx.array, requests: list[Request]) -> mx.array:
    """Step 9. Like `masks`, but a token is allowed only if the tokens left after it can reach a match."""
    raise NotImplementedError("step 9: write masks_in_budget")


def generate(model: Model, dfa: DFA, requests: list[Request]) -> list[bytes]:
    """Like `run_batch`, but within the budget, so that every answer is a match."""
    next_state = token_table(dfa, model.vocabulary, model.end_tokens)
    distance = distances(next_state, dfa.accepting)
    for request in requests:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a prompt, and max_tokens of at least 1")
        needed = distance[request.state].item()
        if needed > request.max_tokens:
            raise ValueError(f"a match needs {needed:.0f} tokens, but max_tokens is {request.max_tokens}")
    while running := [request for request in requests if not request.is_done]:
        step(model, next_state, running, masks_in_budget(next_state, distance, running))
    return [text_of(model, request.answer) for request in requests]


def main(folder: str, prompt: str, pattern: str) -> None:
    dfa = compile_dfa([parse(pattern)])
    model = load(Path(folder))
    request = Request(model.encode(prompt), state=dfa.starts[0])
    [answer] = generate(model, dfa, [request])
    print(answer.decode())


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(f"usage: python {sys.argv[0]} FOLDER PROMPT REGEX")
    try:
        main(*sys.argv[1:])
    except (OSError, ValueError, re.error, OverflowError, RecursionError) as error:
        sys.exit(f"error: {error}")
