"""The prompts of a call, and its settings from the keywords and the generation configurations."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.int64]

_CHUNK = 4096
_NEW_TOKENS = 20  # Transformers' default, as is top_k's
_FOR_EVER = 2**31 - 1
_HONOURED = frozenset((
    "max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id", "pad_token_id",
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "suppress_tokens",
    "begin_suppress_tokens", "num_return_sequences", "prefill_chunk_size",
))  # fmt: skip
# These change no token of a greedy or sampled search.
_INERT = frozenset((
    "use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "bos_token_id", "decoder_start_token_id", "renormalize_logits", "transformers_version",
    "early_stopping", "length_penalty", "low_memory", "num_beam_groups", "diversity_penalty",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold",
    "assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size",
))  # fmt: skip
_ONLY_IN_SAMPLING = ("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff")
# The value that turns a setting off, where that is not 0, False or empty.
_NEUTRAL = {"num_beams": 1, "typical_p": 1, "encoder_repetition_penalty": 1, "guidance_scale": 1}


@dataclass(frozen=True)
class Prompts:
    padded: Ids  # [batch, width], as the result begins
    tokens: list[Ids]  # without their padding
    has_gaps: bool  # whether padding lies between two tokens of a prompt
    device: torch.device | None  # where the caller's tensor is


@dataclass(frozen=True)
class Settings:
    new_tokens: int
    least_tokens: int  # no sequence stops before it has so many
    stops: tuple[int, ...]
    pad: int
    bans: dict[int, int]  # a token, and how many must be drawn before it may be
    chunk: int
    repetition: float
    sampling: dict[str, float]  # keywords of `sample`; empty for a greedy search
    seed: int


def read_call(
    model: Any, input_ids: Any, mask: Any, config: Any, keywords: dict[str, Any]
) -> tuple[Prompts, Settings]:
    given = _merge(model, config, keywords)
    stops, pads = _ids(given, "eos_token_id"), _ids(given, "pad_token_id")
    pad = (*pads, *stops, 0)[0]
    sampling = _sampling(given) if given.get("do_sample") else {}
    copies = _whole(given, "num_return_sequences", 1, least=1)
    if copies > 1 and not sampling:
        raise ValueError(f"num_return_sequences is {copies}, which needs do_sample=True.")
    prompts = _prompts(input_ids, mask, pad, bool(pads) and pad not in stops, copies)

    width = prompts.padded.shape[1]
    if "max_length" in given and "max_new_tokens" not in given:
        new_tokens = _whole(given, "max_length", 0, least=width + 1) - width
    else:
        new_tokens = _whole(given, "max_new_tokens", _NEW_TOKENS, least=1)
    least = _whole(given, "min_new_tokens", max(_whole(given, "min_length", 0) - width, 0))
    bans = dict.fromkeys(_ids(given, "begin_suppress_tokens"), 1)
    bans |= dict.fromkeys(stops if least else (), min(least, _FOR_EVER))
    bans |= dict.fromkeys(_ids(given, "suppress_tokens"), _FOR_EVER)
    chunk = _whole(given, "prefill_chunk_size", _CHUNK, least=1)
    repetition = _positive(given, "repetition_penalty")
    seed = int(torch.randint(2**63 - 1, (), device="cpu")) if sampling else 0
    return prompts, Settings(new_tokens, least, stops, pad, bans, chunk, repetition, sampling, seed)


@cache
def _known() -> frozenset[str]:
    names = vars(import_module("transformers").GenerationConfig())
    return frozenset(name for name in names if not name.startswith("_"))


def _stated(config: Any) -> dict[str, Any]:
    """Without the entries of its own that a configuration may have, which generation ignores."""
    values = {} if config is None else vars(config)
    return {name: value for name, value in values.items() if value is not None and name in _known()}


def _merge(model: Any, config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """A keyword of None turns a setting off, as it does in Transformers."""
    if not (config is None or isinstance(config, import_module("transformers").GenerationConfig)):
        raise TypeError(f"generation_config is a GenerationConfig, not a {type(config).__name__}.")
    models, own = _stated(model.generation_config), _stated(config) | keywords
    if models.pop("do_sample", False) and "do_sample" not in own:
        warnings.warn(
            "model.generation_config sets do_sample, but rocke.torch.generate is greedy by "
            "default. Pass do_sample=True or do_sample=False.",
            stacklevel=4,
        )
    merged = {"top_k": 50} | models | own
    given = {name: value for name, value in merged.items() if value is not None}
    for name, value in given.items():
        if name in _HONOURED or name in _INERT or _is_off(name, value, given):
            continue
        if name not in _known():
            raise TypeError(f"rocke.torch.generate does not take {name}. Use model.generate.")
        source = "" if name in own else ", which model.generation_config sets"
        raise NotImplementedError(
            f"rocke.torch.generate cannot honour {name}={value!r}{source}. "
            f"Pass {name}=None, or use model.generate."
        )
    return given


def _is_off(name: str, value: Any, given: Mapping[str, Any]) -> bool:
    if name == "cache_implementation":
        return bool(value != "quantized")
    if name in _ONLY_IN_SAMPLING and not given.get("do_sample"):
        return True
    if isinstance(value, (list, tuple, dict)):
        return not value
    if name not in _known() or name.endswith("_token_id") or name == "max_time":
        return False
    return isinstance(value, Real) and value == _NEUTRAL.get(name, 0)


def _whole(given: Mapping[str, Any], name: str, usual: int, least: int = 0) -> int:
    value = given.get(name, usual)
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}.")
    return int(value)


def _real(given: Mapping[str, Any], name: str, usual: float) -> float:
    value = given.get(name, usual)
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a number, not {value!r}.")
    return float(value)


def _positive(given: Mapping[str, Any], name: str) -> float:
    if not 0 < (value := _real(given, name, 1)) < math.inf:
        raise ValueError(f"{name} is {value}, but must be above 0 and finite.")
    return value


def _sampling(given: Mapping[str, Any]) -> dict[str, float]:
    chosen = {"temperature": _positive(given, "temperature")}
    if top_k := _whole(given, "top_k", 0):
        chosen["top_k"] = min(top_k, _FOR_EVER)
    for name, off in (("top_p", 1), ("min_p", 0)):
        if not 0 <= (value := _real(given, name, off)) <= 1:
            raise ValueError(f"{name} is {value}, but must be from 0 to 1.")
        if value != off:
            chosen[name] = value
    return chosen


def _ids(given: Mapping[str, Any], name: str) -> tuple[int, ...]:
    return tuple(_integers(given.get(name, ()), name).reshape(-1).tolist())


def _integers(values: Any, name: str) -> Ids:
    if isinstance(values, Tensor) and values.is_floating_point():
        raise TypeError(f"{name} must hold integers, not {values.dtype}.")
    array = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}.")
    return array.astype(np.int64)


def _prompts(input_ids: Any, mask: Any, pad: int, pad_is_padding: bool, copies: int) -> Prompts:
    if isinstance(input_ids, Mapping):
        raise TypeError("input_ids is a mapping. Pass a tokenizer's result as **inputs.")
    listed = isinstance(input_ids, (list, tuple))
    if listed:
        padded, kept = _padded([_integers(row, "input_ids") for row in input_ids], pad)
    else:
        padded = _integers(input_ids, "input_ids")
        # With no mask, Transformers takes the pad token for padding unless it is a stop token.
        kept = (padded != pad) | (not pad_is_padding)
    if padded.ndim != 2 or not len(padded):
        raise ValueError(f"input_ids is [batch, length], but has the shape {padded.shape}.")
    if mask is not None:
        mask = torch.as_tensor(mask).cpu().float().numpy()
        if mask.shape != padded.shape or (listed and not kept.all()):
            raise ValueError(
                f"attention_mask has the shape {mask.shape}, but must have that of input_ids, "
                "whose rows must then be equally long."
            )
        kept = mask == 1
        if not (kept | (mask == 0)).all():
            raise ValueError("attention_mask must hold only 0 and 1.")
    if not (filled := kept.any(axis=1)).all():
        raise ValueError(f"prompt {filled.argmin()} of input_ids has no token that is not padding.")
    padded, kept = padded.repeat(copies, axis=0), kept.repeat(copies, axis=0)
    runs = kept[:, 0] + (kept[:, 1:] > kept[:, :-1]).sum(axis=1)
    device = input_ids.device if isinstance(input_ids, Tensor) else None
    return Prompts(padded, [row[own] for row, own in zip(padded, kept)], runs.max() > 1, device)


def _padded(rows: list[Ids], pad: int) -> tuple[Ids, Any]:
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError("input_ids is a list of one or more prompts, each of them a list of ids.")
    lengths = np.array([len(row) for row in rows])
    kept = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    padded = np.full(kept.shape, pad, np.int64)
    padded[kept] = np.concatenate(rows)
    return padded, kept
