"""Comparing what vLLM's engine generates with a model of Transformers."""

import torch

from helpers.tiny_models import VOCABULARY


def random_prompts(lengths=(5, 37, 18, 3)):
    """More than the engine takes at once, and some longer than its chunks."""
    random = torch.Generator().manual_seed(2)
    return [torch.randint(3, VOCABULARY, (n,), generator=random).tolist() for n in lengths]


def generate(llm, prompts, tokens=5):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)


@torch.no_grad()
def worst_error(results, model):
    """Of the best five log-probabilities of each step, against the model in float32."""
    errors = [
        abs(each.logprob - wanted[token].item())
        for _, best, wanted in steps(results, model)
        for token, each in best.items()
    ]
    return torch.tensor(errors).max().item()


@torch.no_grad()
def steps(results, model):
    """Each new token, its rivals, and the model's log-probabilities after the same tokens."""
    for result in results:
        prompt, (answer,) = result.prompt_token_ids, result.outputs
        ids = torch.tensor([[*prompt, *answer.token_ids[:-1]]])
        logits = model.float()(ids).logits[0, len(prompt) - 1 :]
        yield from zip(answer.token_ids, answer.logprobs, logits.log_softmax(-1), strict=True)
