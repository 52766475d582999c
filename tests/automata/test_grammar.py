import itertools
import pickle
import random

import oracle
import pytest

import minigen
from minigen import ConstraintError, Grammar
from minigen.automata.lazy import without_prefix
from minigen.constraint.recent import from_json
from minigen.core.terms import derive_all
from tests import generators
from tests.masks.test_masks import assert_masks_equal_a_plain_loop

TEXTS = ["".join(text) for size in range(5) for text in itertools.product("ab(é", repeat=size)]
SUMS = """
root ::= sum ("=" sum)?   # a comment
sum  ::= term (space [-+] space term)*
term ::= [0-9]+ | [a-z] [a-z_]{0, 3}
       | "(" space sum space ")"
space ::= | " "
"""


def random_grammars(rng, count):
    while count:
        source = generators.grammar(rng)
        try:
            yield source, Grammar(source)
            count -= 1
        except ConstraintError as error:
            assert "left recursion" in str(error) or "never end" in str(error), source


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.heavy
def test_random_grammars_agree_with_another_parser(seed, vocabulary):
    rng = random.Random(seed)
    for source, grammar in random_grammars(rng, 15):
        reference = oracle.Reference(source)
        assert [text for text in TEXTS if grammar.matches(text) != reference.matches(text)] == [], source
        assert all(grammar.matches(reference.derive(rng)) for _ in range(10)), source
        assert reference.matches(oracle.random_walk(grammar.compile(vocabulary), vocabulary, rng, 10)), source
        assert_masks_equal_a_plain_loop(grammar, vocabulary, rng, 4)


@pytest.mark.parametrize("model", ["folder", "piece_folder"])
def test_answers_are_valid_within_tight_budgets(model, request):
    engine = minigen.load(request.getfixturevalue(model))
    budgets = range(1, 20, 2)
    requests = [minigen.Request("?", constraint=Grammar(SUMS), max_tokens=n, temperature=4, seed=n) for n in budgets]
    for budget, result in zip(budgets, engine.generate_batch(requests)):
        assert len(result.tokens) <= budget and oracle.Reference(SUMS).matches(result.text), result


@pytest.mark.parametrize(
    ("source", "accepted", "rejected"),
    [
        (r'root ::= "\x41\u00e9\U0001F980\t\r\n\\\"\[\]"', ['Aé🦀\t\r\n\\"[]'], [""]),
        (r"root ::= [^\n\]a-c] [x-] [\u4e00-\u9fff]", ["d-山", "🦀x一"], ["]x山", "bx山", "dy山"]),
        ("root ::= . .", ["\n🦀"], ["a"]),
        ('root ::= "a"{2} "b"{1,} "c"{0,2}', ["aab", "aabbcc"], ["ab", "aa", "aabccc"]),
        ('root ::= "#" # "x"\r\n  "y"\r\n', ["#y"], ["#xy"]),
        ('\ufeffroot::=my-rule_2\nmy-rule_2::=""', [""], ["a"]),
        ('root ::= a a "x"\na ::= | "(" a ")"', ["x", "()x", "(())()x"], ["()()()x"]),
        ('root ::= (a*)* "b"\na ::= ("a" a)?', ["b", "aaab"], ["a"]),
    ],
)
def test_syntax(source, accepted, rejected):
    grammar = pickle.loads(pickle.dumps(Grammar(source)))
    assert all(map(grammar.matches, accepted)) and not any(map(grammar.matches, rejected))


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= "(" root ")" | "a"', "(" * 3000 + "a" + ")" * 3000),
        ('root ::= "a" root root | ""', "a" * 60),
        ('root ::= "a" root "b"? | "a" root "c"? | ""', "a" * 100 + "bc" * 5),
        ('root ::= "a" root "a" | "b" root "b" | ""', "ab" * 40 + "ba" * 40),
        ("root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(2000)) + 'r2000 ::= "b"', "a" * 99),
        ("root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}+\n" for n in range(45)) + 'r45 ::= "a" root?', "aa"),
        ("root ::= r0\n" + "".join(f'r{n} ::= r{n + 1} | "b"\n' for n in range(49)) + 'r49 ::= "a" root?', "aa"),
    ],
    ids=lambda value: value[:25],
)
def test_deep_and_ambiguous_grammars(source, text, vocabulary):
    guide = Grammar(source).compile(vocabulary)
    state = guide.start
    for token in [*(vocabulary.tokens.index(letter.encode()) for letter in text), 1]:
        assert guide.mask(state)[token]
        state = guide.advance(state, token)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "a"\n  missing', "'missing' is not defined, in rule 'root' at line 2"),
        ('root ::= sum\nsum ::= sum "+" "1" | "1"', r"left recursion \(sum -> sum\).* 'sum' at line 2"),
        ('root ::= a\na ::= "x"? b\nb ::= c a | "y"\nc ::= ""', "left recursion.*a -> b.* line [23]"),
        ('root ::= "a" loop?\n\nloop ::= "(" loop ")"', "never end, in rule 'loop' at line 3"),
        ('root ::= loop\nloop ::= "(" loop ")"', "never end, in rule 'loop' at line 2"),
        ('start ::= "a"', "no rule 'root'"),
        ("", "no rule 'root'"),
        ('root ::= "a"\nroot ::= "b"', "already defines.* line 2"),
        ("root ::= a\na ::= <think>", "tokens.* 'a' at line 2"),
        ("root ::= !<[5]>", "tokens.* 'root' at line 1"),
        ('root ::= "a', "unclosed.* line 1"),
        ('root ::= ("a"\nb ::= "b"', r"unclosed '\(', in rule 'root' at line 1"),
        ('root ::= "a")', r"not '\)'.* line 1"),
        (r'root ::= "\d"', "bad escape"),
        (r'root ::= "\ud800"', "not a Unicode character"),
        ("root ::= [z-a]", "range"),
        ('root ::= "a"{3,1}', "lower count"),
        ('root ::= "a"{,1}', "expected a repeat"),
        ("root ::= * 'a'", "nothing to repeat|unexpected"),
        ('start: "a"', "name ::=|unexpected"),
        ("root ::= " + "(" * 60 + ")" * 60, "nest more than 50"),
        ("root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(150)) + 'r150 ::= "a"', "open before"),
        ("root ::= r0\n" + "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40 ::= "a"', "limit"),
        ('root ::= r0\nr40 ::= "a"\n' + "".join(f"r{n} ::= r{n + 1}{{999999999}}\n" for n in range(40)), "limit"),
        (None, "must be a string"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_refusals_name_the_rule_and_the_line(source, message):
    with pytest.raises(ConstraintError, match=message):
        Grammar(source)


def test_a_grammar_from_json():
    assert from_json("grammar", '"root ::= [a-c]+"').matches("cab")


@pytest.mark.parametrize("prefix", ["a", "ab", "(é"])
def test_without_prefix(prefix):
    for source, grammar in random_grammars(random.Random(0), 10):
        term = without_prefix(grammar._term, prefix.encode())
        expected = [text for text in TEXTS if grammar.matches(text) and not text.startswith(prefix)]
        assert [text for text in TEXTS if derive_all(term, text.encode()).nullable] == expected, source
