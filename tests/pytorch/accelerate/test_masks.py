"""Windows, padding and packed sequences reach the kernel as such, and other masks stay right."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers")

from torch.overrides import TorchFunctionMode  # noqa: E402
from transformers import masking_utils  # noqa: E402

from helpers.tiny_models import build, error, sample_inputs  # noqa: E402
from rocke.torch import _transformers, accelerate  # noqa: E402

CAUSAL, WINDOW = (None, 0), (7, 0)
TENSORS = ("bias", "key_ranges", "cu_seqlens_q", "block_mask")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """For each call of the kernel: its window, and which tensors it has to hide keys."""
    seen, attention = [], _transformers.attention

    def spy(*tensors, **how):
        seen.append((how["window"], *(name for name in TENSORS if how.get(name) is not None)))
        return attention(*tensors, **how)

    monkeypatch.setattr(_transformers, "attention", spy)
    return seen


def assert_same(model, run):
    wanted = run()
    with accelerate(model, only="attention"):
        assert error(run(), wanted) <= 2e-5


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "bert"])
def test_windows_and_padding_need_no_bias(place, calls, name, padding):
    model, inputs = build(name, device=place), sample_inputs(name, device=place, padding=padding)
    seen = inputs["attention_mask"].bool() if padding else ...
    assert_same(model, lambda: model(**inputs).logits[seen])
    windows = [None, None] if name == "bert" else [WINDOW, CAUSAL]
    assert calls == [(window, "key_ranges") if padding else (window,) for window in windows]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_needs_no_bias(place, calls, cache):
    model = build("gemma3", device=place)
    inputs = sample_inputs("gemma3", device=place, length=6, padding="left")
    how = {"max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": cache}
    how |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    assert_same(model, lambda: torch.stack(model.generate(**inputs, **how, do_sample=False).logits))
    assert len(calls) == 10 and not any("bias" in each for each in calls)


def test_packed_sequences_become_their_lengths(place, calls):
    model, inputs = build("gemma3", device=place), sample_inputs("gemma3", device=place)
    positions = torch.tensor([[*range(10), 0, 1], [0, *range(4), *range(7)]], device=place)
    assert_same(model, lambda: model(**inputs, position_ids=positions, use_cache=False).logits)
    assert calls == [(WINDOW, "cu_seqlens_q"), (CAUSAL, "cu_seqlens_q")]


def test_padding_with_a_hole_is_a_bias_for_each_key(place, calls):
    model = build("llama", device=place)
    inputs = sample_inputs("llama", device=place, padding="left")
    inputs["attention_mask"][0, 5] = 0
    assert_same(model, lambda: model(**inputs).logits[inputs["attention_mask"].bool()])
    assert calls == [(CAUSAL, "bias", "key_ranges")] * 2


def mask_of(model, tokens, **how):
    embeddings = model.get_input_embeddings()(tokens)
    return masking_utils.create_causal_mask(
        model.config, embeddings, how.pop("padding"), None, **how
    )


@pytest.mark.parametrize(("length", "more"), [(12, ()), (520, ("block_mask",))])
def test_any_other_mask_is_a_dense_bias(place, calls, length, more):
    model = build("llama", device=place, num_hidden_layers=1, num_attention_heads=2)
    tokens = sample_inputs("llama", device=place, batch=1, length=length)["input_ids"]
    how = {"padding": None, "or_mask_function": lambda row, head, query, key: key == length // 2}
    assert_same(model, lambda: model(tokens, attention_mask=mask_of(model, tokens, **how)).logits)
    assert calls == [(None, "bias", *more)]


def test_a_mask_that_is_written_to_loses_its_structure(place, calls):
    model = build("llama", device=place)
    inputs = sample_inputs("llama", device=place, padding="right")

    @torch.inference_mode()
    def with_a_prefix():
        mask = mask_of(model, inputs["input_ids"], padding=inputs["attention_mask"])
        mask[..., :4] = True
        return model(inputs["input_ids"], attention_mask=mask).logits

    assert_same(model, with_a_prefix)
    assert calls == [(None, "bias")] * 2


class Waits(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waiting = ("item", "tolist", "nonzero", "equal", "__bool__", "__int__")
        self.count += function.__name__ in waiting
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["padding", "positions", "lengths"])
def test_more_layers_do_not_wait_more_for_the_device(place, case):
    def waits(layers):
        model = accelerate(build("llama", device=place, num_hidden_layers=layers), only="attention")
        inputs = sample_inputs("llama", device=place, padding="left" if case == "padding" else None)
        if case != "padding":
            inputs["position_ids"] = torch.arange(12, device=place)[None] % 6
        if case == "lengths":
            starts = torch.arange(0, 25, 6, dtype=torch.int32, device=place)
            inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        with Waits() as mode:
            model(**inputs, use_cache=False)
        return mode.count

    assert 0 < waits(1) == waits(3)


def test_a_compiled_model_keeps_windows_and_padding_out_of_a_dense_bias(place):
    model = build("gemma3", device=place)
    inputs = sample_inputs("gemma3", device=place, padding="left") | {"use_cache": False}
    wanted, nodes = model(**inputs).logits[:, 3:], []

    def backend(graph, _):
        nodes.extend(each for each in graph.graph.nodes if "rocke.attention" in str(each.target))
        return graph

    accelerate(model, only="attention")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert error(compiled(**inputs).logits[:, 3:], wanted) <= 2e-5
    assert [list(each.kwargs["window"]) for each in nodes] == [[7, 0], [-1, 0]]
    assert {each.kwargs["bias"].meta["example_value"].shape for each in nodes} == {(2, 1, 1, 12)}


def test_a_graph_reads_the_padding_that_its_mask_holds_when_it_runs(place):
    model = build("llama", device=place, num_hidden_layers=1)
    inputs = sample_inputs("llama", device=place, padding="right")
    tokens, padding = inputs["input_ids"], inputs["attention_mask"]
    wanted = model(tokens, attention_mask=padding.flip(0)).logits
    accelerate(model, only="attention")
    mask, compiled = mask_of(model, tokens, padding=padding), torch.compile(model, backend="eager")
    compiled(tokens, attention_mask=mask, use_cache=False)
    mask.copy_(mask.flip(0))
    assert error(compiled(tokens, attention_mask=mask, use_cache=False).logits, wanted) <= 2e-5


def test_decoding_in_a_static_cache_compiles_once(place):
    model, graphs = build("llama", device=place, num_hidden_layers=1), []
    inputs = sample_inputs("llama", device=place, padding="left")
    how = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static"}
    how |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    wanted = torch.stack(model.generate(**inputs, **how, do_sample=False).logits)
    accelerate(model, only="attention")
    model.forward = torch.compile(
        model.forward,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=False,
    )
    given = torch.stack(model.generate(**inputs, **how, do_sample=False).logits)
    assert error(given, wanted) <= 2e-5 and len(graphs) == 2  # the prompt's, and a step's
