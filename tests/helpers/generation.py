"""Checks generated tokens against the logits that the model itself gives for them."""

import copy

import torch

from helpers.tiny_models import VOCABULARY


def prompts_of(*lengths, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=random).tolist() for n in lengths]


def own_logits(model, prompt, new):
    """In float32 on the host, with eager attention: those from which each new token was drawn."""
    exact = copy.deepcopy(model).to("cpu", torch.float32)
    exact.set_attn_implementation("eager")
    with torch.no_grad():
        return exact(torch.tensor([prompt + new[:-1]]), use_cache=False).logits[0, -len(new) :]


def check_greedy(model, prompts, result, margin=None):
    """Each token is the model's best, or within rounding of it, which few of the others are."""
    if margin is None:
        margin = max(8 * torch.finfo(model.dtype).eps, 1e-4)
    width = max(map(len, prompts))
    for prompt, row in zip(prompts, result.tolist(), strict=True):
        assert row[width - len(prompt) : width] == prompt
        logits = own_logits(model, prompt, row[width:])
        shortfall = (logits.amax(-1, keepdim=True) - logits) / logits.abs().max()
        assert shortfall[range(len(logits)), row[width:]].max() <= margin
        assert (shortfall <= margin).float().mean() < 0.1
