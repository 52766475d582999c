import mlx.core as mx

TEXT, OTHER = [0, 74, 103, 110, 110, 113, 281, 35], [0, 50, 51]


def without_a_cache(mine, model, text):
    return mine.forward(model, mx.array(text), mx.arange(len(text)), mine.attend_without_cache)[-1]


def test_a_cache_keeps_each_layer_s_keys_and_values(mine, same):
    cache, layers = mine.KVCache(), mx.random.normal([2, 3, 5, 2, 4], key=mx.random.key(0))
    for part in [slice(0, 2), slice(2, 3), slice(3, 5)]:
        for number, (q, k, v) in enumerate(layers):
            expected = mine.attention(q, k, v)[part]
            hint = "each layer has its own keys and values. Put the new ones after the old, and store them all"
            same(
                cache.attend(number, q[part], k[part], v[part]), expected, f"layer {number} at token {part.start}", hint
            )


def test_a_text_in_pieces_gives_the_same_logits(mine, model, same):
    cache = mine.KVCache()
    for length in [4, 5, 8]:
        yours = mine.next_logits(model, [cache], [TEXT[:length]])
        hint = "pass on the layer's number, count positions from cache.length, and take the last token's logits"
        same(yours, without_a_cache(mine, model, TEXT[:length])[None], f"the logits after {length} tokens", hint)
        assert cache.length == length, "Hint: set cache.length to the length of the text"


def test_texts_share_one_pass_over_their_new_tokens(mine, model, same, monkeypatch):
    caches, fed, forward = [mine.KVCache(), mine.KVCache()], [], mine.forward
    expected = mx.stack([without_a_cache(mine, model, text) for text in (TEXT, OTHER)])
    mine.next_logits(model, caches[:1], [TEXT[:6]])
    monkeypatch.setattr(mine, "forward", lambda *given: fed.append(given[1].tolist()) or forward(*given))
    yours = mine.next_logits(model, caches, [TEXT, OTHER])
    assert fed == [TEXT[6:] + OTHER], "Hint: call `forward` once, with only the tokens that the caches lack"
    same(yours, expected, "the logits [text, id]", "in `attend`, give each cache only its own slice of q, k and v")
