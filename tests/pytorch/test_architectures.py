"""Each causal language model of the installed Transformers gives eager's logits, or is refused.

A sample runs by default. ROCKE_TEST_ARCHITECTURES=all runs every one, and -rs lists those that
could not be built.
"""

import inspect
import os

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from helpers.tiny_models import TOLERANCE, VOCABULARY, error, tiny_model  # noqa: E402
from rocke.torch import _transformers, register_attention  # noqa: E402

# Common models, and one for each way in which a model has been seen to differ from them.
SAMPLE = """llama mistral qwen3_moe gemma2 gpt2 gpt_oss gpt_neo bert whisper falcon doge blt moshi
    deepseek_v32 minimax_m3_vl_text gemma4_text""".split()  # noqa: SIM905
# The only refusals that are right. In some releases these models withhold the mask.
REFUSALS = {"minimax_m3_vl_text": "block_indices", "moshi": "no attention_mask"}
EVERY = os.environ.get("ROCKE_TEST_ARCHITECTURES") == "all"
KINDS = sorted(kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if EVERY or kind in SAMPLE)
CACHES = ("cache", "past_key_values", "cache_params")


def prefill(model, tokens, mask, **more):
    logits = model(input_ids=tokens, attention_mask=mask, use_cache=False, **more).logits
    return logits if mask is None else logits[mask[:, -logits.shape[1] :].bool()]


def last_logits(model, tokens, mask):
    return prefill(model, tokens, mask, logits_to_keep=4)


def decode(model, tokens, mask, ends=(16, 17, 18)):
    accepted = inspect.signature(model.forward).parameters
    name = next((name for name in CACHES if name in accepted), "past_key_values")
    cache, logits = None, []
    for start, end in zip((0, *ends), ends):
        inputs = {"input_ids": tokens[:, start:end], name: cache}
        inputs["attention_mask"] = None if mask is None else mask[:, :end]
        result = model(**inputs, use_cache=True)
        cache = next(result[name] for name in CACHES if name in result)
        logits.append(result.logits[:, -4:])
    return torch.cat(logits, 1)


def decode_several(model, tokens, mask):
    return decode(model, tokens, mask, (16, 20, 24))


def generate(model, tokens, mask, **more):
    result = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens) if mask is None else mask,
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        prefix_allowed_tokens_fn=lambda row, so_far: [7],
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
        **more,
    )
    return torch.stack(result.logits)


def generate_in_static_cache(model, tokens, mask):
    return generate(model, tokens, mask, cache_implementation="static")


def draft(model, tokens, mask):
    """An assistant has no keys of its own, and takes the hidden states of the model it serves."""
    shared = {}
    for kind in model.config.get_text_config().layer_types:
        shared[kind] = torch.randn(2, 2, 1, tokens.shape[1], 32).to(tokens.device, model.dtype)
    hidden = torch.randn(2, 1, 2 * model.config.backbone_hidden_size).to(shared[kind])
    return model(inputs_embeds=hidden, attention_mask=mask, shared_kv_states=shared).logits


STEPS = (prefill, last_logits, decode, decode_several, generate, generate_in_static_cache)


@torch.no_grad()
def compare(kind, place, implementation):
    """For each way to run the model: the error or the refusal, or else why eager failed."""
    try:
        eager = tiny_model(kind, "eager").to(place)
    except Exception as cause:
        if not EVERY:
            raise
        pytest.skip(f"{kind} could not be built: {cause!r:.200}")
    ours = tiny_model(kind, implementation).to(place)
    tokens = torch.randint(3, VOCABULARY, (2, 24)).to(place)
    padding = (torch.arange(24) >= torch.tensor([[0], [5]])).to(tokens)
    found, missing = {}, {}
    for step in [draft] if kind.endswith("_assistant") else STEPS:
        for mask in (None, padding):
            name = step.__name__ + ("" if mask is None else " with padding")
            try:
                torch.manual_seed(0)
                wanted = step(eager, tokens, mask)
                if not wanted.isfinite().all():
                    raise OverflowError("its logits are not finite")
            except Exception as cause:
                missing[name] = cause
                continue
            try:
                torch.manual_seed(0)
                found[name] = error(step(ours, tokens, mask), wanted)
            except (TypeError, ValueError) as refusal:
                if "rocke's attention" not in str(refusal):
                    raise
                found[name] = str(refusal)
    return found, missing


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_eagers_or_the_model_is_refused(place, kind):
    found, missing = compare(kind, place, register_attention())
    assert found, missing
    if kind in SAMPLE:  # not every model takes a static cache
        assert all("static" in name for name in missing), missing
    for name, outcome in found.items():
        if isinstance(outcome, str):
            assert kind in REFUSALS and REFUSALS[kind] in outcome, f"{name}: {outcome}"
        else:
            assert outcome <= TOLERANCE, name


@pytest.mark.parametrize(
    ("kind", "dropped", "step"),
    [
        ("llama", "window", "prefill"),
        ("llama", "key_ranges", "prefill with padding"),
        ("doge", "bias", "prefill"),
    ],
)
def test_an_attention_that_drops_a_mask_fails_the_comparison(
    place, monkeypatch, kind, dropped, step
):
    attention = _transformers.attention
    monkeypatch.setattr(
        _transformers, "attention", lambda *qkv, **how: attention(*qkv, **how | {dropped: None})
    )
    assert compare(kind, place, register_attention())[0][step] > 4 * TOLERANCE
