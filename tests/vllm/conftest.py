"""vLLM's engine in this process, on the emulator. `make test-vllm` installs what it needs."""

import os
from collections import defaultdict
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version

import pytest

from helpers.devices import chosen_devices


@pytest.fixture(scope="session", autouse=True)
def rig(request, tmp_path_factory):
    try:
        version("emulated_platform")
    except PackageNotFoundError:
        pytest.skip("needs vLLM on the emulator: run make test-vllm")
    emulated = [name for name in chosen_devices(request.config) if name.startswith("emu")]
    if not emulated:
        pytest.skip("the engine runs only on an emulated device")
    os.environ.update(
        VLLM_ROCKE="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        VLLM_CPU_CI_ENV="1",  # no warm-up
        VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("vllm")),
    )
    from vllm.model_executor.models import registry

    from rocke.torch import host_device

    # vLLM would start a process, and import itself again, to look at each architecture.
    registry._run_in_subprocess = lambda function: function()
    with host_device("emu:gfx942" if "emu:gfx942" in emulated else emulated[0]):
        yield


@pytest.fixture
def calls(monkeypatch):
    """For each op of rocke, the arguments of its calls. Small tensors are copied."""
    import torch

    from rocke import _invoke

    seen, run_again = defaultdict(list), _invoke.run_again

    def kept(value):
        return value.clone() if torch.is_tensor(value) and value.numel() <= 64 else value

    def recording(op, arguments, *launch):
        seen[op.name].append({k: kept(v) for k, v in arguments.items() if v is not None})
        return run_again(op, arguments, *launch)

    monkeypatch.setattr(_invoke, "run_again", recording)
    return seen


@pytest.fixture
def log():
    """The plug-in's lines in vLLM's log."""
    import logging

    import vllm.logger

    lines = []

    def keep(record):  # a filter, since vLLM drops handlers when it sets up its log
        lines.append(record.getMessage())
        return True

    vllm.logger._print_info_once.cache_clear()
    logging.getLogger("vllm.rocke").addFilter(keep)
    yield lines
    logging.getLogger("vllm.rocke").removeFilter(keep)


@pytest.fixture
def engine(tmp_path):
    """Starts an LLM on a model of Transformers, or on a name or folder. Prefill is cut in 16s."""

    @contextmanager
    def start(model, **options):
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory

        if hasattr(model, "save_pretrained"):
            model.save_pretrained(tmp_path)
            model = tmp_path
        settings = {
            "attention_backend": "ROCKE",
            "dtype": "bfloat16",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "max_model_len": 128,
            "max_num_batched_tokens": 16,
            "max_num_seqs": 3,
            "block_size": 16,
            "kv_cache_memory_bytes": 1 << 21,
            "kernel_config": {"enable_jit_warmup": False},
            "compilation_config": {"custom_ops": ["none"]},  # those are in vLLM's library
        }
        try:
            llm = LLM(str(model), **settings | options)
        except Exception:
            cleanup_dist_env_and_memory()
            raise
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()  # which ends the process groups too

    return start
