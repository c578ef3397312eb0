"""Code depends on what a GPU has, so a new one gets nothing that its row does not list."""

import re
from pathlib import Path

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from rocke.core.arch import ArchTarget, known_arches

ROOT = Path(__file__).parents[2]
# A comparison with a name, or a list of names to look one up in.
NAME_TEST = re.compile(
    r'([=!]=|(starts|ends)_?with\(|contains\(|( in|^\w+ =) [(\[{])\s*"(gfx|sm_)'
    r'|"(gfx|sm_)\w*"\s*([=!]=|in )'
)


def lines_that_match(pattern, *folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    sources = [path for path in paths if path.suffix in (".cpp", ".h", ".py")]
    if not sources:
        pytest.skip("needs a checkout")
    lines = [(path, line) for path in sources for line in path.read_text().splitlines()]
    return [f"{path.relative_to(ROOT)}: {line}" for path, line in lines if pattern.search(line)]


def test_no_code_tests_the_name_of_a_gpu():
    for control in ('arch.starts_with("gfx12")', 'name == "sm_90a"', '"gfx942" != target.name'):
        assert NAME_TEST.search(control)
    assert NAME_TEST.search('_FNUZ_TARGETS = ("gfx942",)')
    assert not lines_that_match(NAME_TEST, "src", "python/rocke")


def test_no_kernel_names_a_generation():
    generation = re.compile(r"cdna|rdna|hopper|gfx\d|sm_90|mi[23]\d\d|h[12]00", re.IGNORECASE)
    assert not lines_that_match(generation, "src/kernels", "src/tile", "src/lang")


@pytest.mark.parametrize("arch", known_arches())
def test_a_row_agrees_with_itself(arch):
    target = ArchTarget.from_gfx(arch)
    has = set(target.features)
    assert ("wave64" in has) == (target.wave_size == 64)
    assert len(has & {"combined_counter", "store_counter", "split_counters"}) == ("amdgpu" in has)
    assert len(has & {"wmma_repeated", "wmma_halved"}) == ("wmma" in has)


@rk.kernel
def asks(out, feature: rk.Const[str] = ""):
    out[0] = 1 if rk.target.has(feature) else 0


def test_a_kernel_can_ask_for_each_documented_feature():
    docs = ROOT / "docs/language.md"
    if not docs.exists():
        pytest.skip("needs a checkout")
    table = docs.read_text().split("| Kind | Features |")[1].split("\n\n")[0]

    def has(feature):
        out = np.zeros(1, np.int32)
        asks(out, feature=feature, device="emu:gfx942")
        return out[0]

    assert set(filter(has, re.findall(r"`(\w+)`", table))) == {
        "amdgpu", "mfma", "mfma_tf32", "buffer_loads", "direct_to_lds", "fnuz_fp8", "cdna", "cdna3",
    }  # fmt: skip
    with pytest.raises(ValueError, match='there is no feature "cdna9"'):
        has("cdna9")


def test_a_name_that_only_starts_like_a_known_gpu_is_refused():
    with pytest.raises(ValueError, match="not an AMD GPU whose instructions rocke knows"):
        rocke.assemble("s_endpgm", "gfx12")
