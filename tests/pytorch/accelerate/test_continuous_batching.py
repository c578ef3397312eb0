"""`generate_batch` on an accelerated model gives the tokens of plain `generate`."""

import dataclasses

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from helpers.tiny_models import VOCABULARY, build  # noqa: E402
from rocke.torch import accelerate  # noqa: E402

FIELDS = {each.name for each in dataclasses.fields(transformers.ContinuousBatchingConfig)}
PAGED = {"write_kv", "paged_attention"}


@pytest.mark.parametrize(
    ("name", "settings", "ops"),
    [
        ("llama", {}, PAGED | {"append_attention"}),
        ("qwen3_moe", {"max_blocks_per_request": 0}, PAGED),
        ("gpt_oss", {}, PAGED | {"attention"}),
        ("deepseek_v3", {}, {"attention"}),
    ],
)
def test_the_tokens_are_those_of_generate(place, ran, name, settings, ops):
    if name == "deepseek_v3" and "page_size" not in FIELDS:
        pytest.skip("this release of Transformers has no paged cache of latents")
    model = build(name, device=place, eos_token_id=None)
    # The longest prompt takes several steps, and passes the sliding window.
    prompts = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (3, 21, 9)]
    how = {"max_new_tokens": 4, "do_sample": False}
    wanted = [
        model.generate(torch.tensor([each], device=place), **how)[0, len(each) :].tolist()
        for each in prompts
    ]
    sizes = {"page_size" if "page_size" in FIELDS else "block_size": 8, "max_batch_tokens": 16}
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, **sizes, **settings)
    accelerate(model, only=["attention", "experts"])
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(**how, eos_token_id=-1),
        continuous_batching_config=batching,
        progress_bar=False,
    )
    assert [each.generated_tokens for each in results.values()] == wanted
    assert ops <= ran.keys() and model.config._attn_implementation == "rocke"
