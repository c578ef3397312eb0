"""A small language model with its linear layers, norms and attention on rocke's kernels.

    python examples/language_model.py                    # on the GPU, or else in the emulator
    python examples/language_model.py --device emu:gfx942 --prompt "Name a colour." --tokens 4

It answers the prompt, then feeds the same tokens to PyTorch in bfloat16 and in float32 and compares
the logits. It needs PyTorch and transformers, and downloads 270 MB.
"""

import argparse
import copy
import inspect
import sys

import torch
import transformers

import rocke
import rocke.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# That model's, for --random-weights.
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}


def stepper(model, cache=None):
    """A function from the next tokens to their logits, which keeps a KV cache."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    # Its name depends on the version of transformers.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return lambda tokens: model(tokens, **{name: cache}).logits[0]


def logits(model, tokens, prompt_length):
    """For each token: the prompt in one step, then the rest one by one through the KV cache."""
    steps = tokens.split([prompt_length] + [1] * (tokens.shape[1] - prompt_length), dim=1)
    return torch.cat(list(map(stepper(model), steps)))


def generate(model, prompt, count, stop):
    """Greedy decoding. Gives the prompt with the answer, and the logits that led to it."""
    step, tokens, scores = stepper(model), [prompt], []
    while len(scores) < count and (not scores or tokens[-1].item() != stop):
        scores.append(step(tokens[-1]))
        tokens.append(scores[-1][-1].argmax().view(1, 1))
    return torch.cat(tokens, dim=1), torch.cat(scores)


def compare(ours, theirs, exact):
    """Whether rocke's logits are as good as PyTorch's own in bfloat16, within a factor of two."""
    error, their_error = ((each.float() - exact).abs().max().item() for each in (ours, theirs))
    best, second = exact.topk(2).values.unbind(-1)
    clear = best - second > 2 * their_error
    agree = ours.argmax(-1) == exact.argmax(-1)
    print(f"Largest error of a logit against float32: rocke {error:.3f}, PyTorch {their_error:.3f}")
    print(
        f"The argmax agrees at {agree[clear].sum()} of the {clear.sum()} positions where the top "
        f"two differ by more than twice PyTorch's error. In all: {agree.sum()} of {len(agree)}."
    )
    return error <= 2 * their_error and bool(agree[clear].all())


def load(options):
    """The model, its tokenizer if it has one, and the prompt's tokens."""
    if options.random_weights:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**ARCHITECTURE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model, None, torch.randint(config.vocab_size, (1, 128))
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return model, tokenizer, tokenizer(text, return_tensors="pt").input_ids


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="hip:0, cuda:0 or emu:gfx942; by default the first GPU")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=8, help="the most to generate")
    parser.add_argument("--random-weights", action="store_true", help="seeded, with no download")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        device = rocke.device(options.device)
        model, tokenizer, prompt = load(options)
    except (OSError, ValueError, rocke.Error) as error:
        sys.exit(f"{parser.prog}: {error}")
    on_gpu = not device.emulated and torch.cuda.is_available()
    place = f"cuda:{device.name.partition(':')[2]}" if on_gpu else "cpu"
    model, prompt = model.to(place).eval(), prompt.to(place)
    length, original = prompt.shape[1], copy.deepcopy(model)

    with torch.no_grad(), rocke.torch.host_device(device):
        print(rocke.torch.accelerate(model))
        tokens, ours = generate(model, prompt, options.tokens, tokenizer and tokenizer.eos_token_id)
        answer = tokens[0, length:].tolist()
        print(
            "Answer:", tokenizer.decode(answer, skip_special_tokens=True) if tokenizer else answer
        )
        theirs = logits(original, tokens[:, :-1], length)
        exact = logits(original.float(), tokens[:, :-1], length)
    if not compare(ours, theirs, exact):
        sys.exit("The logits do not match.")
    print("The logits match.")


if __name__ == "__main__":
    main()
