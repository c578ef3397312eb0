"""Each argument that Transformers gives rocke's attention is honoured, or refused by name."""

import warnings
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from helpers.autograd import assert_near  # noqa: E402
from helpers.tiny_models import TOLERANCE, VOCABULARY, error, tiny_model  # noqa: E402
from rocke.torch import _transformers, register_attention, swap_layers  # noqa: E402

LENGTH = 12
DECODER = SimpleNamespace(is_causal=True, indexer=SimpleNamespace(block_size=5))
ENCODER = SimpleNamespace(is_causal=False)
AHEAD = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]  # of a key, from a query


@pytest.fixture
def attend(place):
    return transformers.AttentionInterface()[register_attention()]


@pytest.fixture
def qkv(place):
    return [torch.randn(2, heads, LENGTH, 32).to(place, torch.float16) for heads in (4, 2, 2)]


@pytest.fixture
def tokens(place):
    return torch.randint(3, VOCABULARY, (2, 24)).to(place)


@pytest.fixture
def pair(place):
    """A tiny model with eager attention, and the same with rocke's."""
    names = ("eager", register_attention())
    return lambda kind, *task, **changes: [
        tiny_model(kind, name, *task, **changes).to(place).requires_grad_(False) for name in names
    ]


@pytest.fixture
def biases(monkeypatch):
    """The bias of each call that reaches the kernel."""
    seen, attention = [], _transformers.attention

    def spy(*tensors, **keywords):
        seen.append(keywords["bias"])
        return attention(*tensors, **keywords)

    monkeypatch.setattr(_transformers, "attention", spy)
    return seen


def exact(q, k, v, visible, sinks=None):
    k, v = (each.float().repeat_interleave(2, 1) for each in (k, v))
    scores = (q.float() @ k.mT / 32**0.5).where(visible.to(q.device), -torch.inf)
    scores = scores if sinks is None else torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., :LENGTH] @ v).transpose(1, 2)


@pytest.mark.parametrize(
    ("layer", "keywords", "visible"),
    [
        (DECODER, {}, AHEAD <= 0),
        (DECODER, {"is_causal": False}, AHEAD < LENGTH),
        (ENCODER, {"is_causal": True}, AHEAD <= 0),
        (torch.nn.Identity(), {}, AHEAD < LENGTH),
        (DECODER, {"sliding_window": 4}, (AHEAD <= 0) & (AHEAD > -4)),
        (ENCODER, {"sliding_window": 4}, AHEAD.abs() < 4),
    ],
)
def test_without_a_mask_the_flags_say_what_is_hidden(attend, qkv, layer, keywords, visible):
    assert_near(attend(layer, *qkv, None, **keywords)[0], exact(*qkv, visible))
    q, k, v = qkv
    if layer is DECODER:
        last = attend(layer, q[:, :, -1:], k, v, None, **keywords)[0]
        assert_near(last, exact(*qkv, visible)[:, -1:])


@pytest.mark.parametrize("additive", [False, True])
def test_chosen_keys_and_blocks_narrow_the_mask(attend, qkv, place, additive):
    mask = (AHEAD <= 0).expand(2, 1, -1, -1).to(place)
    mask = torch.where(mask, 0.0, -1e9) if additive else mask
    own = torch.arange(LENGTH, device=place)
    indices = torch.stack([own, own - 3, own + 1, own], -1).expand(2, -1, -1)
    given = attend(DECODER, *qkv, mask, indices=indices.int())[0]
    assert_near(given, exact(*qkv, (AHEAD == 0) | (AHEAD == -3)))
    blocks = torch.stack([own * 0, own // 5]).expand(2, -1, -1)[..., None]  # by group of heads
    visible = (own // 5 == blocks).repeat_interleave(2, 1) & (AHEAD <= 0).to(place)
    assert_near(attend(DECODER, *qkv, mask, block_indices=blocks)[0], exact(*qkv, visible))


def test_each_row_may_have_a_sink_of_its_own(attend, qkv, place):
    sinks = torch.randn(2, 4, LENGTH, 1, device=place) + 2
    assert_near(attend(DECODER, *qkv, None, sinks=sinks)[0], exact(*qkv, AHEAD <= 0, sinks))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"temperature": 2.0}, "does not know the argument temperature"),
        ({"head_mask": torch.ones(4)}, "does not know the argument head_mask"),
        ({"output_attentions": True}, "no output_attentions"),
        ({"block_indices": torch.zeros(2, 2, LENGTH, 1)}, "block_indices, but no attention_mask"),
        ({"cu_seq_lens_q": torch.tensor([0, 12, 24])}, "cu_seq_lens_q and cu_seq_lens_k"),
        (dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 5, 12])), "do not fit"),
        ({"attention_mask": torch.ones(LENGTH, LENGTH).long()}, "torch.int64 of shape"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(attend, qkv, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        attend(DECODER, *qkv, **{"attention_mask": None} | keywords)


def test_queries_are_never_placed_among_the_keys_by_guessing(attend, qkv):
    q, k, v = qkv
    with pytest.raises(ValueError, match="4 queries and 12 keys with is_causal, but no attention"):
        attend(DECODER, q[:, :, :4], k, v, None)


def test_a_request_for_deterministic_gradients_is_not_dropped(attend, qkv):
    q, k, v = qkv
    attend(DECODER, q, k, v, None, deterministic=True)
    with pytest.raises(ValueError, match="use_deterministic_algorithms"):
        attend(DECODER, q.requires_grad_(), k, v, None, deterministic=True)


def test_a_keyword_of_the_users_own_can_be_declared(pair, tokens):
    eager, ours = pair("llama")
    with pytest.raises(ValueError, match=r"ignore=\['task'\]"):
        ours(tokens, task=3)
    ours.set_attn_implementation(register_attention("rocke_with_task", ignore=["task"]))
    assert error(ours(tokens, task=3, unset=None).logits, eager(tokens).logits) <= TOLERANCE


def test_float32_is_not_narrowed_and_float64_is_refused(pair, tokens):
    eager, ours = (model.float() for model in pair("llama"))
    assert error(ours(tokens).logits, eager(tokens).logits) <= 2**-17
    with pytest.raises(TypeError, match="but LlamaAttention gave it torch.float64"):
        ours.double()(tokens)


def test_a_training_step_takes_the_trainers_keywords(pair, tokens):
    inputs = {"labels": tokens, "num_items_in_batch": torch.tensor(46), "use_cache": False}
    inputs |= {"token_type_ids": torch.zeros_like(tokens), "output_hidden_states": True}
    gradients = []
    for model in pair("llama"):
        model.requires_grad_().train().gradient_checkpointing_enable()
        model(tokens, attention_mask=torch.ones_like(tokens), **inputs).loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    assert error(*gradients) <= TOLERANCE


@pytest.mark.parametrize(("lengths", "use_cache"), [(False, False), (True, False), (True, True)])
def test_packed_sequences_do_not_see_each_other(pair, tokens, place, lengths, use_cache):
    eager, ours = pair("llama")
    wanted = torch.cat([eager(part).logits for part in tokens[:1].split([10, 14], 1)], 1)
    positions = torch.cat([torch.arange(10), torch.arange(14)])[None].to(place)
    starts = torch.tensor([0, 10, 24], dtype=torch.int32, device=place)
    more = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 14} if lengths else {}
    given = ours(tokens[:1], position_ids=positions, use_cache=use_cache, **more).logits
    assert error(given, wanted) <= TOLERANCE


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_prompt_without_padding_reaches_the_kernel_with_no_mask(
    pair, tokens, biases, kind, cache
):
    how = {"max_new_tokens": 2, "min_new_tokens": 2, "disable_compile": True}
    pair(kind)[1].generate(
        tokens, attention_mask=torch.ones_like(tokens), cache_implementation=cache, **how
    )
    assert [bias is None for bias in biases] == [True] * 4


def test_a_static_cache_compiles_to_one_graph(pair, tokens, compiled):
    models = pair("llama", num_hidden_layers=1)
    models[1].forward = compiled(models[1].forward)
    how = {"max_new_tokens": 1, "cache_implementation": "static", "max_cache_len": 32}
    how |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    wanted, given = (model.generate(tokens, **how).logits[0] for model in models)
    assert error(given, wanted) <= TOLERANCE


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bert", {"is_decoder": False}),
        ("modernbert", {}),
        ("clip_text_model", {}),
        ("t5", {}),
        ("bart", {"is_decoder": False}),
        ("llama", {"is_causal": False}),
        ("gpt2", {"is_causal": False}),
        ("gemma", {"use_bidirectional_attention": True}),
        ("olmoe", {"sliding_window": 8}),
    ],
)
def test_encoders_and_cross_attention_see_what_eager_does(pair, tokens, place, kind, changes):
    eager, ours = pair(kind, None, **changes)
    more = {"decoder_input_ids": tokens[:, :9]} if eager.config.is_encoder_decoder else {}
    for shorter in (24, 19):
        mask = torch.arange(24, device=place) < torch.tensor([[24], [shorter]], device=place)
        wanted, given = (model(tokens, attention_mask=mask, **more)[0] for model in (eager, ours))
        assert error(given[:, :19], wanted[:, :19]) <= TOLERANCE


def test_whisper_transcribes_as_with_eager(pair, place):
    features = torch.randn(1, 80, 24).to(place, torch.float16)
    how = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    models = pair("whisper", "SPEECH_SEQ_2_SEQ", max_source_positions=12)
    wanted, given = (model.generate(features, **how).logits[0] for model in models)
    assert error(given, wanted) <= TOLERANCE


def test_the_last_queries_of_layers_that_share_a_cache_stay_in_their_places(pair, tokens):
    wanted, given = (model(tokens, logits_to_keep=4).logits for model in pair("gemma4_text"))
    assert error(given, wanted) <= TOLERANCE


def test_a_model_that_looks_up_its_attention_by_name_keeps_it_with_a_warning(pair, tokens):
    with pytest.warns(UserWarning, match="models of GPTNeoConfig compute their own attention"):
        eager, ours = pair("gpt_neo")
    assert torch.equal(ours(tokens).logits, eager(tokens).logits)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pair("llama")
    assert not any("their own attention" in str(each.message) for each in caught)


def test_a_swap_lists_mixtrals_experts_and_routers():
    kept = swap_layers(tiny_model("mixtral", "eager")).kept
    parts = [f"model.layers.{layer}.mlp.{part}" for layer in (0, 1) for part in ("gate", "experts")]
    assert list(kept) == parts
