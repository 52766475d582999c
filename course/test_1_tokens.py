import json

import pytest

from minigen.core.encoder import open_encoder


def vocabulary_of(mine, folder):
    try:
        return mine.token_bytes(json.loads((folder / "tokenizer.json").read_text()), 400)
    except KeyError as error:
        hint = "if it is a letter of a spelling, check that exactly 68 bytes are not printable, 173 among them"
        pytest.fail(f"The key {error} was not found. Hint: {hint}.")


def test_each_id_has_bytes(mine, folder):
    vocabulary = vocabulary_of(mine, folder)
    assert len(vocabulary) == 400, (
        "Hint: return one entry for each id below `size`, which may be more than there are tokens"
    )
    assert all(isinstance(text, bytes) for text in vocabulary), (
        "Hint: a token is bytes, not str: it may be half a character"
    )
    assert vocabulary[-1] == b"", 'an id that has no token gets b""'


@pytest.mark.parametrize("text", ["Hello!", "a b", "tab\tand\nline", "\x7f\xa0\xad", "é 🦙", "a <tool>"])
def test_the_tokens_of_a_text_add_up_to_it(mine, folder, text):
    vocabulary = vocabulary_of(mine, folder)
    tokens = list(open_encoder(folder).encode(text, add_special_tokens=False).ids)
    found = b"".join(vocabulary[token] for token in tokens)
    assert found == text.encode(), (
        f"`tokenizers` cuts {text!r} into {tokens}, which your table spells {found}. Hint: each letter of a spelling "
        "stands for one byte, so do not encode it. The 68 other bytes take their letters in rising order."
    )


def test_special_tokens_have_no_text(mine, folder):
    vocabulary = vocabulary_of(mine, folder)
    assert vocabulary[:2] == [b"", b""], "Hint: <s> and </s> are in the vocab too, so handle `added_tokens` after it"


def test_an_added_token_is_plain_text(mine):
    added = [{"id": 1, "content": "é !", "special": False}]
    found = mine.token_bytes({"model": {"vocab": {"a": 0}}, "added_tokens": added}, 2)
    assert found == [b"a", "é !".encode()], (
        "Hint: an added token need not be in the vocab, and its content is not disguised"
    )
