"""Prompt-lookup speculation: draft the next few tokens, so that one forward pass can confirm several.

A draft token comes from the constraint's jump-forward text, or from what followed the same tokens earlier in the prompt
or the answer. The model still chooses every token, so a bad draft costs only time. Each kind of draft token keeps a hit
rate for its request, and a step takes those of all its rows that pay for the rows they add.
"""

import functools
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minigen.core.job import BaseJob, Snapshot
from minigen.policies.canonical import CanonicalTokens
from minigen.policies.forcing import END_ANSWER, forced_at

MAX_MATCH = 6  # a longer match is no better a sign
MAX_CANDIDATES = 8
WINDOW = 1024  # tokens of the answer that are searched
JUMP_FORWARD = 0  # the kind of a token that must come; that of a copied one is the length of its match
PRIOR_WEIGHT = 3
PRIORS = (0.9, 0.1, 0.2, 0.35, 0.55, 0.7, 0.85)
PRIORS_IN_JSON = (0.9, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)  # structured answers mostly repeat and copy


class DraftToken(NamedTuple):
    token: int
    kind: int


class PromptLookup:
    """Tokens are held as the characters of a string, which makes n-gram lookup a call to `str.rfind`."""

    def __init__(self, job: BaseJob, canonical: CanonicalTokens | None, is_json: bool) -> None:
        self._prompt_tokens, self._canonical = job.prompt, canonical
        self._hits = [prior * PRIOR_WEIGHT for prior in (PRIORS_IN_JSON if is_json else PRIORS)]
        self._tries = [PRIOR_WEIGHT] * len(PRIORS)
        self._drafted: dict[int, DraftToken] = {}  # by position: the last draft, and one more that was too unlikely

    @functools.cached_property
    def _prompt(self) -> str:
        return _as_string(self._prompt_tokens)

    def draft(self, job: BaseJob, limit: int, min_chance: float) -> list[float]:
        """Put the likely next snapshots in the history. Returns the chance that the answer gets as far as each."""
        self._learn(job)
        snapshot, chance, chances = job.last, 1.0, list[float]()
        recent = job.cache.tokens[max(len(job.prompt), job.length - WINDOW) : job.length - 1]
        context = self._prompt + _as_string(recent)
        context += chr(snapshot.token) if snapshot.position else ""
        while len(chances) < limit and (draft := self._best_candidate(job, snapshot, context)):
            self._drafted[snapshot.position + 1] = draft
            chance *= self._hits[draft.kind] / self._tries[draft.kind]
            if chance < min_chance:
                break
            snapshot = job.extend(snapshot, draft.token)
            if snapshot.done or forced_at(snapshot).tokens == (END_ANSWER,):
                break
            chances.append(chance)
            context += chr(draft.token)
        return chances

    def _learn(self, job: BaseJob) -> None:
        """Compare the last draft with what the model has chosen since."""
        drafted, self._drafted = self._drafted, {}
        for position, draft in drafted.items():
            if position > job.last.position:
                break
            self._tries[draft.kind] += 1
            if job.history[position].token != draft.token:
                break
            self._hits[draft.kind] += 1

    def _best_candidate(self, job: BaseJob, snapshot: Snapshot, context: str) -> DraftToken | None:
        pieces = job.vocabulary.tokens
        for draft in self._candidates(snapshot, context):
            has_text = draft.token < len(pieces) and pieces[draft.token]
            if has_text and job.guide.advance(snapshot.state, draft.token) is not None:
                return draft
        return None

    def _candidates(self, snapshot: Snapshot, context: str) -> Iterator[DraftToken]:
        """Candidates for the token after a snapshot, best first. The constraint may forbid some."""
        yield from (DraftToken(token, JUMP_FORWARD) for token in forced_at(snapshot).tokens[:1])
        canonical = self._canonical
        if not canonical or not (text := canonical.guide.jump_forward_text(snapshot.state)):
            yield from _copied(context)
            return
        # A last token may take in what follows, and an earlier copy shows how.
        if len(canonical.guide.fewest_tokens(text)) == 1:
            yield from (DraftToken(draft.token, JUMP_FORWARD) for draft in _copied(context) if draft.kind > 1)
        for longer in (text + b":", text):  # after a key comes a colon
            if (token := canonical.first_token(longer)) is not None:
                yield DraftToken(token, JUMP_FORWARD)


def worth_feeding(
    chances: Sequence[list[float]], rows: int, cost: Callable[[int, int], float], margin: float
) -> list[int]:
    """How much of each draft to add to a step of this many rows.

    The profit is the tokens that the drafts should bring, less those that plain steps would make in the added time.
    It must be more than `margin` tokens a row.
    """
    likeliest = sorted(((chance, owner) for owner, own in enumerate(chances) for chance in own), reverse=True)
    best_profit, best_count, expected = margin * rows, 0, 0.0
    for count, (chance, _) in enumerate(likeliest, 1):
        expected += chance
        profit = expected - rows * (cost(rows, count) - 1)
        if profit > best_profit:
            best_profit, best_count = profit, count
    owners = [owner for _, owner in likeliest[:best_count]]
    return [owners.count(owner) for owner in range(len(chances))]


def _copied(context: str) -> Iterator[DraftToken]:
    """What followed earlier occurrences of the last tokens: longest match first, then most recent."""
    longest = 0
    while longest < MAX_MATCH and context.rfind(context[-longest - 1 :], 0, -1) >= 0:
        longest += 1
    for length in range(longest, 0, -1):
        end = len(context) - 1
        for _ in range(MAX_CANDIDATES):
            if (at := context.rfind(context[-length:], 0, end)) < 0:
                break
            end = at + length - 1
            yield DraftToken(ord(context[at + length]), length)


def _as_string(tokens: Sequence[int]) -> str:
    """The same as joining `chr` of each, in a fifth of the time."""
    return array("i", tokens).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
