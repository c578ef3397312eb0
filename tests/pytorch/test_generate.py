"""rocke.torch.generate gives the tokens of model.generate, and honours or refuses each setting."""

# ruff: noqa: E402
import gc
import threading
import weakref

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

import rocke.torch
from helpers.generation import check_greedy, own_logits, prompts_of
from helpers.tiny_models import build
from rocke.torch import generate
from rocke.torch._generate import session

ENDLESS = {"eos_token_id": None}
NEVER_MET = {"eos_token_id": 999}  # the host must watch for it all the same
_models = {}


@pytest.fixture
def model(place):
    """One layer in float32, in which no rounding changes a token. Its trace is shared."""
    if place not in _models:
        _models[place] = fresh(place)
    return _models[place]


def fresh(place, **changes):
    settings = {"num_hidden_layers": 1, "tie_word_embeddings": False} | changes
    return build("llama", torch.float32, place, **settings)


def left_padded(place, *lengths):
    rows = [[0] * (max(lengths) - len(row)) + row for row in prompts_of(*lengths)]
    ids = torch.tensor(rows, device=place)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def engine_of(model):
    return session._sessions[model].engine


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_prompts_may_be_padded_on_either_side_or_listed_and_cut_into_chunks(model, place):
    inputs, prompts = left_padded(place, 7, 2, 5), prompts_of(7, 2, 5)
    wanted = model.generate(**inputs, max_new_tokens=4, **ENDLESS)
    assert len(wanted[:, 7:].unique()) > 4
    given = generate(model, **inputs, max_new_tokens=4, **ENDLESS)
    assert (given.device, given.dtype) == (wanted.device, wanted.dtype)
    assert torch.equal(given, wanted)
    assert torch.equal(generate(model, inputs["input_ids"], max_length=11, **ENDLESS), wanted)
    chunked = generate(model, prompts, max_new_tokens=4, prefill_chunk_size=3, **ENDLESS)
    assert torch.equal(chunked, wanted)
    right = torch.tensor([row + [9] * (7 - len(row)) for row in prompts], device=place)
    mask = inputs["attention_mask"].flip(1)
    given = generate(model, right, attention_mask=mask, max_new_tokens=4, **ENDLESS)
    assert torch.equal(given, torch.cat([right, wanted[:, 7:]], 1))


def test_rows_stop_and_are_padded_and_streamed_as_in_transformers(model, place):
    inputs = left_padded(place, 7, 2, 5)
    free = model.generate(**inputs, max_new_tokens=4, **ENDLESS)[:, 7:].tolist()
    stops = [free[0][0], free[1][3], free[2][1]]
    for keywords in ({"pad_token_id": 1}, {"min_new_tokens": 2, "max_new_tokens": 5}):
        keywords = {"max_new_tokens": 300, "eos_token_id": stops} | keywords
        ours, theirs = Recorder(), Recorder()
        wanted = model.generate(**inputs, **keywords, streamer=theirs)
        assert torch.equal(generate(model, **inputs, **keywords, streamer=ours), wanted)
        assert ours.seen == theirs.seen
        assert wanted.shape[1] <= 12


def test_penalties_and_suppressed_tokens_come_from_keywords_or_configurations(model, place):
    ids = torch.tensor(prompts_of(60, 60), device=place)
    plain = model.generate(ids, max_new_tokens=5, **ENDLESS)
    first, second = plain[:, 60].tolist()
    for keywords in (
        {"repetition_penalty": 3.0},
        {"suppress_tokens": [first], "begin_suppress_tokens": [second]},
    ):
        wanted = model.generate(ids, max_new_tokens=5, **ENDLESS, **keywords)
        assert not torch.equal(wanted, plain)
        config = transformers.GenerationConfig(max_new_tokens=5, **keywords)
        assert torch.equal(generate(model, ids, generation_config=config, **ENDLESS), wanted)


def test_sampling_follows_the_seed_and_draws_from_the_filtered_distribution(model):
    (prompt,) = prompts_of(1)
    filters = {"temperature": 0.5, "top_k": 6, "top_p": 0.9, "min_p": 0.05}

    def draw(seed, rows, count):
        torch.manual_seed(seed)
        sizes = {"num_return_sequences": rows, "max_new_tokens": count}
        return generate(model, [prompt], do_sample=True, **sizes, **filters, **ENDLESS).cpu()

    assert torch.equal(draw(1, 3, 3), draw(1, 3, 3))
    assert not torch.equal(draw(1, 3, 3), draw(2, 3, 3))
    scores = own_logits(model, prompt, [0]) / 0.5
    for warper in ("TopK", 6), ("TopP", 0.9), ("MinP", 0.05):
        scores = getattr(transformers, f"{warper[0]}LogitsWarper")(warper[1])(None, scores)
    chances = scores[0].softmax(-1)
    shares = draw(3, 150, 1)[:, 1].bincount(minlength=len(chances)) / 150
    assert torch.equal(shares > 0, chances > 0)
    assert ((shares - chances).abs() <= 4 * (chances * (1 - chances) / 150).sqrt()).all()


def test_pages_are_given_by_need_and_keep_their_contents_as_the_cache_grows(place, monkeypatch):
    monkeypatch.setattr("rocke.torch._generate.pages._FEWEST", 1)
    monkeypatch.setattr("rocke.torch._generate.engine._STRETCH", 2)
    model, prompts = fresh(place), prompts_of(62, 3, 31)
    check_greedy(model, prompts, generate(model, prompts, max_new_tokens=6, **NEVER_MET))
    assert len(engine_of(model)._pages.caches[0]) == 3 + 1 + 2


def test_the_model_is_unchanged_and_its_changes_are_followed(place):
    model, prompts = fresh(place), prompts_of(6)
    before = [(type(each), dict(vars(each))) for each in model.modules()], model.config.to_dict()

    def run():
        result = generate(model, prompts, max_new_tokens=3, **ENDLESS)
        check_greedy(model, prompts, result)
        return result.tolist()

    with torch.inference_mode():
        results = [run()]
    assert [(type(each), vars(each)) for each in model.modules()] == before[0]
    assert (model.config.to_dict(), model.config._attn_implementation) == (before[1], "sdpa")
    engine = engine_of(model)
    generate(model, prompts_of(40, 2), max_new_tokens=2)
    model.model.rotary_emb.inv_freq.data.mul_(3)
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(4)
    results.append(run())
    old = model.lm_head.weight  # alive, so that only a survey shows that it was replaced
    model.lm_head.weight = torch.nn.Parameter(-old)
    results.append(run())
    assert engine_of(model) is engine
    model.model.layers[0].self_attn.scaling *= -1
    results.append(run())
    assert len(set(map(str, results))) == 4
    model.half()
    run()


def test_all_is_freed_on_release_or_with_the_model(place):
    model = fresh(place)
    for free in rocke.torch.release, None:
        generate(model, [[5]], max_new_tokens=1)
        cache = weakref.ref(engine_of(model)._pages.caches[0])
        if free:
            free(model)
        else:
            del model
        gc.collect()
        assert cache() is None


def test_threads_take_turns_and_a_streamer_cannot_start_again(model):
    results = {}

    def run(seed):
        prompts = prompts_of(4, seed=seed)
        results[seed] = prompts, generate(model, prompts, max_new_tokens=3, **ENDLESS)

    threads = [threading.Thread(target=run, args=(seed,)) for seed in (1, 2)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    for seed in (1, 2):
        check_greedy(model, *results[seed])
    again = Recorder()
    again.put = lambda _: generate(model, [[5]])
    with pytest.raises(RuntimeError, match="in this thread already"):
        generate(model, [[5]], streamer=again)


@pytest.mark.parametrize(
    ("ids", "keywords", "kind", "message"),
    [
        ([[5]], {"num_beams": 2}, NotImplementedError, "num_beams=2"),
        ([[5]], {"do_sample": True, "typical_p": 0.5}, NotImplementedError, "typical_p"),
        ([[5]], {"forced_eos_token_id": 0}, NotImplementedError, "forced_eos_token_id"),
        ([[5]], {"return_dict_in_generate": True}, NotImplementedError, "return_dict_in_generate"),
        ([[5]], {"logits_processor": [print]}, TypeError, "does not take logits_processor"),
        ([[5]], {"max_new_tokens": 0}, ValueError, "max_new_tokens is 0"),
        ([[5]], {"do_sample": True, "temperature": 0}, ValueError, "temperature is 0"),
        ([[5]], {"attention_mask": [[1, 1]]}, ValueError, "attention_mask has the shape"),
        ([[5], []], {}, ValueError, "prompt 1 of input_ids has no token"),
        ([[5, 128]], {}, ValueError, "input_ids holds 128"),
        ([[5.0]], {}, TypeError, "input_ids must hold integers"),
        ([5, 6], {}, ValueError, "a list of ids"),
    ],
)
def test_a_bad_call_is_refused_by_name(model, ids, keywords, kind, message):
    with pytest.raises(kind, match=message):
        generate(model, ids, **keywords)


def test_the_models_own_settings_are_never_dropped(model, monkeypatch):
    monkeypatch.setattr(model.generation_config, "no_repeat_ngram_size", 2)
    with pytest.raises(NotImplementedError, match=r"no_repeat_ngram_size=2, which model\."):
        generate(model, [[5]])
    monkeypatch.setattr(model.generation_config, "do_sample", True)
    with pytest.warns(UserWarning, match="greedy by default"):
        result = generate(model, [[5]], max_new_tokens=2, no_repeat_ngram_size=None, **ENDLESS)
    check_greedy(model, [[5]], result)


def test_a_step_is_one_graph_and_a_warm_call_captures_nothing(gpu, monkeypatch):
    model, prompts = build("llama", torch.bfloat16, gpu), prompts_of(9, 30)
    check_greedy(model, prompts, generate(model, prompts, max_new_tokens=600, **NEVER_MET))
    generate(model, prompts, max_new_tokens=2)
    monkeypatch.setattr(engine_of(model).traced.program, "run", None)
    prompts = prompts_of(20, 15, seed=1)
    with torch.profiler.profile() as profile, torch.cuda.stream(torch.cuda.Stream()):
        result = generate(model, prompts, max_new_tokens=50, **ENDLESS).cpu()
    check_greedy(model, prompts, result)
    counts = {each.key: each.count for each in profile.key_averages()}
    assert sum(count for key, count in counts.items() if "GraphLaunch" in key) == 1 + 50
    assert sum(count for key, count in counts.items() if "LaunchKernel" in key) < 10
