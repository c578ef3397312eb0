"""The gate of tools/check_byte_identity.py, and that it can fail."""

import json

import pytest

import check_byte_identity as gate
from rocke import _native
from rocke.core import python_engine


@pytest.mark.parametrize("family", _native.family_names())
def test_every_road_gives_the_pinned_text(family):
    hashes, faults = gate.check_family(family)
    faults += gate.drift(family, hashes, gate.read_golden().get(family, {}))
    assert not faults, "\n".join(faults)


def test_only_registered_families_are_pinned():
    assert set(gate.read_golden()) <= set(_native.family_names()), f"run {gate.UPDATE}"


@pytest.mark.parametrize("road", gate.ROADS)
def test_one_planted_byte_in_one_flavor_fails(road, monkeypatch):
    honest = gate.ROADS[road]

    def planted(*case):
        *others, last = honest(*case)
        return [*others, last.replace("ret void", "ret void ")]

    monkeypatch.setitem(gate.ROADS, road, planted)
    (fault,) = gate.check_family("zero", ["gfx942"])[1]
    assert f"on gfx942, llvm23: {road} differs" in fault and "ret void" in fault


def test_a_family_that_no_sample_reaches_fails(monkeypatch):
    monkeypatch.setattr(gate, "specs_of", lambda family, arch: [])
    assert "no op's sample reaches it" in gate.check_family("gemm")[1][0]


def test_the_command_finds_drift_and_updates_only_when_the_roads_agree(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(gate, "GOLDEN", golden := tmp_path / "golden.json")
    golden.write_text('{"gone": {}}')
    assert gate.main(["--only", "zero", "--update"]) == 0
    assert gate.main(["--only", "zero"]) == 0
    pinned = json.loads(golden.read_text())
    assert list(pinned) == ["zero"]

    pinned["zero"]["gfx1201"] = "0" * 16
    golden.write_text(json.dumps(pinned))
    assert gate.main(["--only", "zero"]) == 1
    assert "zero: its IR has changed on gfx1201." in capsys.readouterr().err

    honest = python_engine.lower_text
    monkeypatch.setattr(python_engine, "lower_text", lambda *a: honest(*a).replace("mul", "add"))
    assert gate.main(["--only", "zero", "--update"]) == 1
    assert json.loads(golden.read_text()) == pinned
