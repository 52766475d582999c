"""The model's own numbers for given tokens. They use caches of their own, so running requests are not disturbed."""

from collections.abc import Callable
from functools import partial
from typing import cast

import mlx.core as mx

from minigen.core.cache import KVCache, Row, first_visible, forward
from minigen.core.llama import Attend, Layer
from minigen.engine.scheduler import Scheduler
from minigen.engine.thread import EngineThread

PROMPT = -1  # the owner of the tokens that all texts see
ANY_END_TOKEN = -1  # as the last token of a text, this stands for any end token


class Scorer:
    """The batch gets a step before each pass, so it keeps moving."""

    def __init__(self, scheduler: Scheduler, thread: EngineThread, length: int) -> None:
        self.scheduler, self.thread, self.length = scheduler, thread, length
        self.model, self.chunk = scheduler.model, scheduler.max_prefill_tokens
        self.caches = scheduler.backend.caches(self.model, length)
        self.cache = self.caches.open(length, length)

    def logits(self, tokens: list[int]) -> mx.array:
        return self._for_each_token(tokens, lambda row: [forward(self.model, [row], self.caches.attention([row]))])[0]

    def hidden_states(self, tokens: list[int]) -> list[mx.array]:
        def of_chunk(row: Row) -> list[mx.array]:
            positions = mx.arange(row.start, row.start + len(row.tokens))
            return self.model.hidden_states(mx.array(row.tokens), positions, self.caches.attention([row]))

        return self._for_each_token(tokens, of_chunk)

    def scores(self, prompt: list[int], texts: list[tuple[int, ...]], eos_ids: frozenset[int]) -> list[float]:
        """Short texts share a pass, with each other and with the part of the prompt that is not cached."""
        prefixes = self.scheduler.prefixes
        self.cache = cache = KVCache(self.length + self.chunk, self.length + self.chunk)
        self.thread.call(lambda: prefixes.fill(cache, prompt, [], []))
        groups: list[list[tuple[int, ...]]] = [[]]
        for text in texts:
            if sum(map(len, groups[-1])) + len(text) > self.chunk:
                groups.append([])
            groups[-1].append(text)
        totals = [total for group in groups if group for total in self._score_together(cache, prompt, group, eos_ids)]
        self.thread.call(lambda: mx.eval(prefixes.add(cache)))
        return totals

    def _score_together(
        self, cache: KVCache, prompt: list[int], texts: list[tuple[int, ...]], eos_ids: frozenset[int]
    ) -> list[float]:
        """The texts lie one after another in the cache. Each has the positions after the prompt, and sees no other."""
        tokens, positions, owners = list(prompt), list(range(len(prompt))), [PROMPT] * len(prompt)
        targets = []  # for each token of each text: the text, the token, and the index whose logits predict it
        for owner, text in enumerate(texts):
            predictors = [len(prompt) - 1, *range(len(tokens), len(tokens) + len(text) - 1)]
            targets += [(owner, token, index) for token, index in zip(text, predictors)]
            tokens += text[:-1]
            positions += range(len(prompt), len(prompt) + len(text) - 1)
            owners += [owner] * (len(text) - 1)

        def logprobs(start: int, due: list[tuple[int, int, int]]) -> list[mx.array]:
            stop = min(start + self.chunk, len(tokens))
            attend = _attend_apart(cache, start, positions[:stop], mx.array(owners[:stop]))
            wanted = sorted({index for _, _, index in due})
            rows = mx.array([index - start for index in wanted], mx.int32)
            logits = self.model(mx.array(tokens[start:stop]), mx.array(positions[start:stop]), attend, rows)
            if not due:
                return [mx.array([])]
            logits = logits.astype(mx.float32)
            places, ids = mx.array([[wanted.index(index), token] for _, token, index in due]).T
            ending = mx.logsumexp(logits[:, mx.array(sorted(eos_ids))], axis=1)
            return [
                mx.where(ids == ANY_END_TOKEN, ending[places], logits[places, ids])
                - mx.logsumexp(logits, axis=1)[places]
            ]

        totals = [0.0] * len(texts)
        for start in range(min(len(cache.tokens), len(prompt) - 1), len(tokens), self.chunk):
            due = [target for target in targets if start <= target[2] < start + self.chunk]
            [found] = self._in_turn(partial(logprobs, start, due))
            for (owner, _, _), logprob in zip(due, cast(list[float], found.tolist())):
                totals[owner] += logprob
        cache.tokens = prompt
        return totals

    def _for_each_token(self, tokens: list[int], of_chunk: Callable[[Row], list[mx.array]]) -> list[mx.array]:
        parts = {start: tokens[start : start + self.chunk] for start in range(0, len(tokens), self.chunk)}
        chunks = [
            self._in_turn(partial(of_chunk, Row(self.cache, start, part, len(part)))) for start, part in parts.items()
        ]
        return self._in_turn(lambda: [mx.concatenate(list(parts)).astype(mx.float32) for parts in zip(*chunks)])

    def _in_turn(self, work: Callable[[], list[mx.array]]) -> list[mx.array]:
        def computed() -> list[mx.array]:
            self.scheduler.step()
            self.scheduler.check_open()
            results = work()
            mx.eval(results, self.cache.arrays())  # a lazy array could not be used on the caller's own stream
            return results

        return self.thread.call(computed)


def _attend_apart(cache: KVCache, start: int, positions: list[int], owners: mx.array) -> Attend:
    """Attention in which the tokens from `start` on see only the prompt and their own text."""
    distance = mx.array(positions[start:])[:, None] - mx.array(positions)  # [queries, keys]
    is_visible = (distance >= 0) & ((owners == PROMPT) | (owners == owners[start:, None]))

    def attend(layer: Layer, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        first = first_visible(min(positions[start:]), layer.window)
        keys, values = cache.write(layer, start, mx.stack([k, v]).swapaxes(1, 2), first)
        mask = (is_visible & (distance < layer.window))[:, first:] if layer.window else is_visible
        mixed = mx.fast.scaled_dot_product_attention(q.swapaxes(0, 1)[None], keys, values, scale=layer.scale, mask=mask)
        return mixed.squeeze(0).swapaxes(0, 1)

    return attend
