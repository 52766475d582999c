"""From a request to the guide, the sampling parameters and the policies that will shape its answer."""

import math
import secrets
from typing import NamedTuple

from minigen.chat.stages import thought_term
from minigen.constraint import JsonSchema
from minigen.core.errors import RequestError
from minigen.core.job import BaseGuide, Policy, TokenLimit
from minigen.core.sampler import SamplingParams
from minigen.core.terms import EMPTY
from minigen.core.vocabulary import Vocabulary
from minigen.engine.prompts import EncodedPrompt, Prompter
from minigen.engine.request import Request
from minigen.masks.token_guide import TokenGuide
from minigen.policies.budget import Budget, Overdraft
from minigen.policies.canonical import CanonicalTokens
from minigen.policies.drops import Drops
from minigen.policies.duplicates import Duplicates
from minigen.policies.forcing import Forcing
from minigen.policies.loops import Loops
from minigen.policies.markers import ProseLimit, ThoughtLimit
from minigen.policies.penalties import Penalties
from minigen.policies.stops import Stops
from minigen.policies.tracker import StageTracker
from minigen.policies.unmarked_calls import UnmarkedCalls

MAX_ANSWER_RESERVE = 2048  # tokens beyond the shortest answer that a thought must leave


class Plan(NamedTuple):
    vocabulary: Vocabulary
    guide: BaseGuide
    params: SamplingParams
    policies: list[Policy]  # in order: the first to give a mask, or to send the job to another snapshot, decides
    stop_ids: list[int]  # the stop strings that are special tokens
    opening: str  # as in `AnswerFormat`
    controls: dict[str, int]  # the tokenizer's


def plan_for(request: Request, prompter: Prompter, encoded: EncodedPrompt, max_tokens: int) -> Plan:
    tokenizer = prompter.tokenizer
    stages, vocabulary, opening, has_unique = prompter.answer_format(request, encoded)
    guide = TokenGuide(stages.term(), vocabulary) if stages else None
    slack = _slack(guide, request, max_tokens) if guide else max_tokens
    controls = [tokenizer.controls[text] for text in request.stop or () if text in tokenizer.controls]
    stop_ids = [token for token in controls if not vocabulary.tokens[token]]

    is_json = isinstance(request.constraint, JsonSchema)
    tracker = StageTracker(stages, guide, is_json, encoded.starts_text and vocabulary.strips_space)
    forcing = Forcing(guide, guide.fewest_tokens if guide else tokenizer.canonical)
    policies: list[Policy] = [tracker, forcing, Drops()]
    if guide:
        policies.append(Overdraft(guide))
    if guide and has_unique:
        policies.append(Duplicates(guide, forcing))
    if request.stop:
        unparsed = EMPTY if stages else thought_term(prompter.chat_format.thought, encoded.thought)
        policies.append(Stops(forcing, request.stop, stop_ids, unparsed, prompter.chat_format.literal_vocabulary))
    if request.stop_loops == "always" or (request.stop_loops and (is_json or request.tools)):
        policies.append(Loops(forcing, tracker, request.stop_loops == "always", _thought_tokens(request, slack)))
    if stages and stages.may_think:
        policies.append(ThoughtLimit(forcing, tracker, stages.closer, _thought_tokens(request, slack)))
    if stages and stages.is_prose and not stages.calls.required:
        policies.append(ProseLimit(forcing, tracker))
    policies += [Budget(guide, forcing), CanonicalTokens(guide, tokenizer.canonical)] if guide else [TokenLimit()]
    factor, presence, frequency = request.repetition_penalty, request.presence_penalty, request.frequency_penalty
    if factor or presence or frequency:
        policies.append(Penalties(factor or 1, presence or 0, frequency or 0))
    if stages and stages.is_prose and stages.calls.tools:
        policies.append(UnmarkedCalls(stages.calls.tools, stages.calls.several))
    return Plan(vocabulary, guide or BaseGuide(), _params(request), policies, stop_ids, opening, tokenizer.controls)


def _thought_tokens(request: Request, slack: int) -> int:
    """A thought leaves half of the slack to the answer, or a quarter if the caller has set its length."""
    reserve = min(slack // (2 if request.thinking_tokens is None else 4), MAX_ANSWER_RESERVE)
    asked = slack if request.thinking_tokens is None else request.thinking_tokens
    return 0 if request.thinking is False else min(slack - reserve, asked)


def _slack(guide: TokenGuide, request: Request, max_tokens: int) -> int:
    """How many are left beyond the least answer. A request that has too few is refused."""
    if start := guide.within(guide.start, max_tokens):
        guide.start = start
        return max_tokens - guide.cost(start)
    limit = "max_tokens is" if max_tokens == request.max_tokens else "the context window has room for"
    otherwise = "a call" if request.tools else "closing the thought"
    what = "the constraint" if request.constraint else otherwise
    raise RequestError(f"{what} needs {guide.needed(max_tokens)}, but {limit} {max_tokens}")


def _params(request: Request) -> SamplingParams:
    temperature = request.temperature
    if temperature is None:
        temperature = 0 if (request.top_k, request.top_p, request.min_p) == (None, None, None) else 1
    return SamplingParams(
        temperature=temperature if temperature > 1e-6 else 0,
        top_k=request.top_k or math.inf,
        top_p=math.inf if request.top_p is None or request.top_p == 1 else request.top_p,
        min_p=request.min_p or 0,
        seed=secrets.randbits(64) if request.seed is None else request.seed,
    )
