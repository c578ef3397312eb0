"""What the plug-in does unasked, and what it refuses."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

UNASKED = """
import pickle, sys
backend = pickle.loads(sys.stdin.buffer.read())  # as a spawned worker does, before any plug-in
from vllm import envs
from vllm.plugins import load_general_plugins
load_general_plugins()
assert backend.name == "ROCKE" and "VLLM_ROCKE" not in envs.environment_variables
print(*sorted(name for name in sys.modules if name.startswith("rocke")))
"""


@pytest.fixture
def backend():
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    return AttentionBackendEnum.ROCKE


def test_unasked_it_only_adds_a_name_which_survives_a_spawn(backend):
    unset = {name: value for name, value in os.environ.items() if name != "VLLM_ROCKE"}
    command = [sys.executable, "-c", UNASKED]
    done = subprocess.run(command, input=pickle.dumps(backend), env=unset, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.splitlines()[-1] == b"rocke rocke._fork rocke._lazy rocke.vllm"


def test_the_command_line_takes_the_name(backend):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    given = parser.parse_args(["--attention-backend", "ROCKE"]).attention_backend
    assert given in ("ROCKE", backend)


def test_the_switch_is_part_of_the_key_of_compiled_graphs(backend):
    from vllm import envs

    assert envs.compile_factors()["VLLM_ROCKE"] == "linear,quantized,norm,activation,experts"


def test_a_wrong_part_is_named(monkeypatch):
    from rocke.vllm import register

    monkeypatch.setenv("VLLM_ROCKE", "norm,expert")
    with pytest.raises(ValueError, match="names 'expert', but is 0, 1, or a list of linear"):
        register()


def test_another_release_is_left_alone_unless_asked(monkeypatch):
    import rocke.vllm

    monkeypatch.setattr("vllm.__version__", "0.37.0")
    monkeypatch.setattr(rocke.vllm, "_attention_backend", pytest.fail)
    with pytest.raises(RuntimeError, match="is for vLLM 0.36, and this is 0.37.0"):
        rocke.vllm.register()
    monkeypatch.delenv("VLLM_ROCKE")
    rocke.vllm.register()


@pytest.mark.parametrize(
    ("arch", "taken"),
    [("gfx942:sramecc+", True), ("gfx1201", True), ("gfx1030", False), (90, True), (80, False)],
)
def test_a_gpu_without_kernels_is_named(monkeypatch, arch, taken):
    from rocke.vllm import _support

    platform = SimpleNamespace(
        is_cpu=lambda: False,
        is_rocm=lambda: isinstance(arch, str),
        is_cuda=lambda: isinstance(arch, int),
        get_device_capability=lambda: SimpleNamespace(to_int=lambda: arch),
    )
    monkeypatch.setattr(_support, "current_platform", platform)
    monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", SimpleNamespace(_GCN_ARCH=arch))
    reason = _support.unsupported_device()
    assert reason is None if taken else f"{arch}, only for gfx90a" in reason


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"dtype": torch.float32}, "dtype"),
        ({"head_size": 640}, "head_size"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "bfloat16"}, "a cache of bfloat16"),
    ],
)
def test_a_layer_that_attention_cannot_run_is_refused(backend, changes, reason):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    layer = AttentionSelectorConfig(64, torch.float16, "auto", 16)._asdict()
    validate = backend.get_class().validate_configuration
    assert validate(device_capability=None, **layer) == []
    (given,) = validate(device_capability=None, **layer | changes)
    assert reason in given


def test_an_argument_that_attention_cannot_honour_is_refused(backend):
    attention = backend.get_class().get_impl_cls()
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        attention(4, 64, 0.125, dual_chunk_attention_config={"chunk_size": 8})
    with pytest.raises(NotImplementedError, match="output_scale"):
        attention(4, 64, 0.125).forward(*[None] * 7, output_scale=torch.ones(1))
