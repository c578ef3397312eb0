"""Text generation with an unchanged Transformers model. docs/generate.md is the manual.

The files, from the call inwards:

    settings.py   the keywords and prompts of a call
    session.py    keeps an engine for each model, and notices when the model has changed
                  (twin.py, reachable.py)
    engine.py     the host's loop, which gives out pages (pages.py) and reads tokens (reader.py)
    batch.py      the state on the device, and the steps that advance it, each one graph (steps.py)
    program.py    runs the trace at any number of tokens, less what is constant (folding.py)
    trace.py      a twin of the model (twin.py), with paged attention (attention.py), as a graph
    tokenwise.py  the check that this graph holds for any packing of tokens
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rocke.torch._accelerate.result import unwrapped
from rocke.torch._generate import session
from rocke.torch._generate.settings import read_call


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Sequence[int]],
    *,
    attention_mask: Tensor | None = None,
    streamer: Any = None,
    generation_config: Any = None,
    **keywords: Any,
) -> Tensor:
    """The prompts and their new ids, as `model.generate` gives them. The model is not changed.

    Args:
        model: a causal language model of Transformers, on one device.
        input_ids: [batch, length], or a list of prompts, which the result has padded on the left.
        attention_mask: 0 for each padding token of `input_ids`, on either side.
        streamer: its `put` gets the prompts and then each step's tokens, and `end` is called last.
        generation_config: settings that come before those of `model.generation_config`.
        keywords: `max_new_tokens`, `min_new_tokens`, `max_length`, `min_length`, `eos_token_id`,
            `pad_token_id`, `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`,
            `repetition_penalty`, `suppress_tokens`, `begin_suppress_tokens`,
            `num_return_sequences` and `prefill_chunk_size`, as in Transformers. Any other that
            would change the result is refused.

    Raises:
        NotImplementedError: for a model or a setting that rocke cannot run, with the reason.
    """
    model = _unwrapped(model)
    prompts, settings = read_call(model, input_ids, attention_mask, generation_config, keywords)
    # What is kept must stay writable in a later call, which may be outside inference mode.
    with torch.inference_mode(False), torch.no_grad(), session.of(model) as held:
        return held.generate(model, prompts, settings, streamer)


def release(model: Any = None) -> None:
    """Frees the cache, the graphs and the trace that `generate` keeps for a model, or for all."""
    session.release(None if model is None else _unwrapped(model))


def _unwrapped(model: Any) -> Any:
    model = unwrapped(getattr(model, "_orig_mod", model))  # that of torch.compile
    config = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generation_config"):
        raise TypeError(
            "generate takes a causal language model of Transformers, such as "
            f"AutoModelForCausalLM gives, but was given a {type(model).__name__}."
        )
    if getattr(config, "is_encoder_decoder", False):
        raise NotImplementedError(
            f"generate runs decoders, but {type(model).__name__} also has an encoder. "
            "Use model.generate."
        )
    return model
