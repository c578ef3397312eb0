"""A model in training mode has the right gradients after `accelerate`, from rocke's kernels."""

# ruff: noqa: E402
import copy
import pickle

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
transformers = pytest.importorskip("transformers", exc_type=ImportError)

from helpers.tiny_models import NAMES, build, tiny_model
from helpers.training import assert_gradients_match, exact_copy, labelled, step, trainee
from rocke.torch import accelerate, restore_layers
from rocke.torch._accelerate.probes import undecorated

DECODER = {"attention_backward", "rms_norm_backward", "embedding_backward"}
DENSE = DECODER | {"rotary_backward", "gemm_activation_backward"}
OPS = {
    "llama": DENSE,
    "qwen3": DENSE,
    "gemma3": DENSE,
    "qwen3_moe": DECODER | {"rotary_backward"},
    "mixtral": DECODER | {"rotary_backward"},
    "gpt_oss": DECODER | {"rotary_backward"},
    "deepseek_v3": DENSE,
    "qwen3_next": DENSE
    | {"causal_conv1d_backward", "activation_backward", "gated_delta_rule_backward"},
    "bert": {"attention_backward", "layer_norm_backward", "embedding_backward"},
    "vit": {"attention_backward", "layer_norm_backward", "conv_weight_grad"},
    "resnet": {"conv_weight_grad"},
}
# The type of the weights, and that of autocast.
FLOAT32, FLOAT16 = (torch.float32, None), (torch.float16, None)
MIXED = (torch.float32, torch.float16)
EMULATED = [("gemma3", MIXED), ("qwen3_next", MIXED), ("gpt_oss", FLOAT16)]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("types", [FLOAT32, FLOAT16, MIXED], ids=["float32", "float16", "mixed"])
@pytest.mark.parametrize("name", NAMES)
def test_every_gradient_matches_float64(place, ran, monkeypatch, name, types):
    if place.type == "cpu" and (name, types) not in EMULATED:
        pytest.skip("the emulator takes only a few")
    dtype, cast = types
    if name == "resnet" and types != FLOAT32:
        pytest.skip("a rounding changes which side of a ReLU a number is on")
    if name == "qwen3_next":  # Transformers would call FLA if it is there, which has no float64
        from transformers.models.qwen3_next import modeling_qwen3_next as modeling

        key = "torch_chunk_gated_delta_rule"
        monkeypatch.setattr(modeling, key, undecorated(getattr(modeling, key)))
    model, inputs = trainee(name, place, dtype), labelled(name, place, dtype)
    exact = exact_copy(model)
    accelerate(model)
    with torch.autocast(place.type, cast, enabled=cast is not None):
        loss = model(**inputs).loss
    loss.backward()
    assert loss.item() == pytest.approx(step(exact, inputs), rel=1e-5 if types == FLOAT32 else 3e-3)
    assert_gradients_match(model, exact, cast or dtype)
    assert OPS[name] <= ran.keys()


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("phi3", DENSE),  # its gate is half of one product
        ("cohere", {"rotary_backward", "layer_norm_backward"}),  # its tables repeat each angle
        ("glm", DENSE),  # it rotates neighbours, in a part of each head
        ("opt", {"embedding_backward"}),  # its embedding of positions has a forward of its own
    ],
)
def test_other_forms_of_layers_are_taken(gpu, ran, kind, ops):
    model = tiny_model(kind, "eager", **{"dropout": 0.0} if kind == "opt" else {})
    model, inputs = model.to(gpu).float().train(), labelled("llama", gpu)
    exact = exact_copy(model)
    assert step(accelerate(model), inputs) == pytest.approx(step(exact, inputs), rel=1e-5)
    assert_gradients_match(model, exact)
    assert ops <= ran.keys()


def test_tables_with_an_angle_for_each_element_stay_on_pytorch(place, ran):
    model, inputs = trainee("llama", place, **ONE_LAYER), labelled("llama", place)

    class OtherRotaryEmbedding(type(model.model.rotary_emb)):
        def forward(self, x, position_ids):
            cos, sin = super().forward(x, position_ids)
            return cos * torch.linspace(1, 2, cos.shape[-1], device=cos.device), sin

    model.model.rotary_emb.__class__ = OtherRotaryEmbedding
    exact = exact_copy(model)
    assert "model.rotary_emb" in accelerate(model, only="rotary").kept
    assert step(model, inputs) == pytest.approx(step(exact, inputs), rel=1e-5) and not ran


def test_each_row_is_rotated_by_its_own_positions(place, ran):
    model, inputs = trainee("llama", place, **ONE_LAYER), labelled("llama", place)
    inputs["position_ids"] = torch.arange(12, device=place) * torch.tensor([[1], [3]]).to(place)
    exact = exact_copy(model)
    step(accelerate(model, only="rotary"), inputs), step(exact, inputs)
    assert_gradients_match(model, exact)
    assert ran == {"rotary": 2, "rotary_backward": 2}


@pytest.mark.parametrize("hooked", [False, True])
def test_three_projections_share_their_backward_pass(place, ran, hooked):
    model = trainee("llama", place, torch.float16, attention_bias=True, **ONE_LAYER)
    attention, inputs = model.model.layers[0].self_attn, labelled("llama", place)
    if hooked:
        attention.k_proj.register_forward_pre_hook(lambda _, args: -args[0])
    exact = exact_copy(model)
    accelerate(attention, only="linear"), accelerate(model, only="rotary")
    step(model, inputs), step(exact, inputs)
    assert_gradients_match(model, exact, torch.float16)
    assert ran["gemm"] == (12 if hooked else 8) and "forward" not in vars(attention.q_proj)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(place, ran, reentrant):
    model = trainee("llama", place, torch.float16, attention_dropout=0.5, **ONE_LAYER)
    inputs = labelled("llama", place) | {"use_cache": False}
    again = copy.deepcopy(accelerate(model))
    again.gradient_checkpointing_enable({"use_reentrant": reentrant})
    losses = []
    for each in (model, again):
        torch.manual_seed(1)
        losses.append(step(each, inputs))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and ran["attention"] == 3
    assert_gradients_match(again, model, torch.float16)
    assert step(model, inputs) != pytest.approx(losses[0], rel=1e-3)


def test_steps_of_a_scaled_loss_follow_pytorchs(place):
    """The first scale overflows. The embedding is frozen, and the model is evaluated in between."""
    model, inputs = trainee("llama", place, **ONE_LAYER), labelled("llama", place)
    model.model.embed_tokens.requires_grad_(False)
    runs = []
    for each in (copy.deepcopy(model), accelerate(model)):
        optimizer = torch.optim.SGD(each.parameters(), 0.2)
        scaler = torch.amp.GradScaler(place.type, 2.0**30, backoff_factor=2.0**-16)
        runs.append([])
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(place.type, torch.float16):
                loss = each.train()(**inputs, num_items_in_batch=torch.tensor(30).to(place)).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            runs[-1].append(loss.item())
        with torch.no_grad():
            runs[-1] += each.eval()(**inputs).loss.item(), scaler.get_scale()
    assert runs[1] == pytest.approx(runs[0], rel=3e-3)
    assert runs[1][0] == runs[1][1] > 1.05 * runs[1][2]


def test_the_table_and_the_kernels_follow_the_mode(place, ran):
    model, inputs = build("llama", torch.float16, place, **ONE_LAYER), labelled("llama", place)
    before = [(type(each), sorted(vars(each))) for each in model.modules()]
    result, parts = (
        accelerate(model),
        {"model.layers.0.mlp", "model.embed_tokens", "model.rotary_emb"},
    )
    assert parts <= result.kept.keys() and "In training mode, rocke also" in str(result)
    with torch.no_grad():
        model(**inputs)
    assert ran.keys() == {"gemm", "rms_norm", "attention"}
    model.train()
    assert parts <= result.swapped.keys()
    twin = pickle.loads(pickle.dumps(model))
    step(twin, inputs)
    assert ran.keys() >= DENSE and all(each.grad is None for each in model.parameters())
    restore_layers(twin)
    assert [(type(each), sorted(vars(each))) for each in twin.modules()] == before


@pytest.mark.parametrize("backend", ["inductor", "rocke"])
def test_it_trains_in_one_compiled_graph(place, ran, backend):
    how = {"backend": backend}
    if place.type == "cpu":  # Inductor takes minutes to build for it
        if backend == "inductor":
            pytest.skip("needs a GPU")
        how["options"] = {"rest": "eager"}
    model = trainee("llama", place, **ONE_LAYER)
    inputs, exact = labelled("llama", place) | {"use_cache": False}, exact_copy(model)
    with torch.autocast(place.type, torch.float16):
        loss = torch.compile(accelerate(model), fullgraph=True, **how)(**inputs).loss
    loss.backward()
    assert loss.item() == pytest.approx(step(exact, inputs), rel=3e-3)
    assert_gradients_match(model, exact, torch.float16)
    assert ran.keys() >= DENSE


def test_an_id_outside_the_table_is_an_error(place):
    if place.type != "cpu":
        pytest.skip("as in PyTorch, it would end the GPU's context")
    with pytest.raises(RuntimeError, match="outside the embedding's table"):
        accelerate(torch.nn.Embedding(4, 8))(torch.tensor([1, 4]))


def test_an_embeddings_options_are_kept(place, ran):
    ids = torch.tensor([[1, 0, 1, 3]], device=place)
    for options in ({"padding_idx": 0}, {"scale_grad_by_freq": True}, {"max_norm": 1.0}):
        layer = torch.nn.Embedding(4, 8, device=place, **options)
        exact = exact_copy(layer)
        for each in (accelerate(layer), exact):
            (each(ids) + 1).square().sum().backward()
        assert_gradients_match(layer, exact)
    assert ran == {"embedding": 1, "embedding_backward": 1}


@pytest.mark.parametrize("packed", [False, True])
def test_the_back_end_finds_the_window_in_a_traced_mask(gpu, packed):
    """So many tokens get a block mask too. The graph is fused, and need not run."""
    model, reports = trainee("llama", gpu, torch.float16, **ONE_LAYER), []
    tokens = torch.ones(1, 520, dtype=torch.long, device=gpu)

    def stop(report):
        reports.append(str(report))
        raise InterruptedError

    options = {"rest": "eager", "report": stop}
    compiled = torch.compile(accelerate(model), backend="rocke", options=options)
    with pytest.raises(Exception, match="InterruptedError"):
        compiled(tokens, position_ids=tokens if packed else None, use_cache=False)
    line = next(each for each in reports[0].splitlines() if " attention [" in each)
    assert ("bias" in line) == ("block_mask" in line) == packed and (packed or "causal" in line)
