"""rocke.Layout, and the command that shows the atoms' layouts."""

import json
import pickle
from xml.etree import ElementTree

import pytest

import rocke
from rocke.cli import main

EXAMPLE = rocke.Layout(threads=[(2, 1, 2), (2, 0, 1)], slots=[(2, 1, 1), (2, 0, 2)])
COLUMN = rocke.Layout(threads=[(64, 0, 1)], slots=[(32, 1, 1)])


def test_a_layout_prints_as_a_table():
    assert str(EXAMPLE).splitlines()[1:] == [
        "    0   1   2   3",
        "0 0.0 0.1 1.0 1.1",
        "1 2.0 2.1 3.0 3.1",
        "2 0.2 0.3 1.2 1.3",
        "3 2.2 2.3 3.2 3.3",
    ]
    assert "the first of 2 copies" in str(EXAMPLE.collapsed(1))


def test_a_layout_is_a_value():
    assert EXAMPLE.threads == [(2, 1, 2), (2, 0, 1)]
    assert rocke.Layout([(2, 0, 1), (2, 0, 2)]) == rocke.Layout([(4, 0, 1)], [(1, 1, 1)])
    assert pickle.loads(pickle.dumps(EXAMPLE)) in {EXAMPLE}
    assert EXAMPLE.transposed().at(3, 2) == (2, 3)
    assert rocke.Layout.spread((8, 16), 32, width=4).at(5, 3) == (1, 7)


def test_padding_and_swizzling_remove_bank_conflicts():
    # Rows of 128 bytes all start in one bank, and eight lanes are served at once.
    assert COLUMN.lds_access("gfx942", "f32").conflicts == 8
    assert COLUMN.lds_access("gfx942", "f32", pad=4).conflicts == 1
    assert COLUMN.lds_access("gfx942", "f32", swizzle=True).conflicts == 1


def test_the_drawing_has_each_element_and_each_lanes_banks():
    drawing = ElementTree.fromstring(COLUMN.svg(COLUMN.lds_access("gfx942", "f32")))
    texts = [each.text for each in drawing if each.tag.endswith("text")]
    assert {f"{t}.{s}" for t in range(64) for s in range(32)} <= set(texts)
    assert any("8-way bank conflicts" in text for text in texts)
    assert sum(each.tag.endswith("rect") for each in drawing) == 1 + 64 * 32 + 64 * 4


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: rocke.Layout([(4, 0, 2)]), ValueError, "no gap or overlap"),
        (lambda: rocke.Layout([(4, 2, 1)]), ValueError, "axis 0 or 1"),
        (lambda: rocke.Layout([(2**40, 0, 1)]), ValueError, "from 0 to 1048576"),
        (lambda: rocke.Layout((4, 0, 1)), TypeError, r"each \(size, axis, step\)"),
        (lambda: EXAMPLE.at(4, 0), ValueError, "thread is 4, but must be from 0 to 3"),
        (lambda: EXAMPLE.piece((1, 4)), ValueError, "does not divide into 1x4 pieces"),
        (lambda: COLUMN.lds_access("gfx942", "f32", pad=1), ValueError, "multiple of 4"),
        (lambda: rocke.Layout([(1024, 0, 1)], [(1024, 1, 1)]).svg(), ValueError, "Take a piece"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_rocke_atoms_lists_shows_and_draws(capsys, tmp_path):
    assert main(["atoms", "--arch", "MI300X", "--json"]) == 0
    assert "mfma_f32_16x16x8_tf32" in {
        a["op_id"] for a in json.loads(capsys.readouterr().out)["atoms"]
    }
    assert main(["atoms", "--arch", "gfx942", "mfma_f32_16x16x16_f16"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:3] == ["15", "48.3", "49.3"]
    assert main(["atoms", "--arch", "sm_90a", "64x8x16", "--svg", str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.svg", "c.svg"]
    with pytest.raises(SystemExit, match="2"):
        main(["atoms", "--arch", "gfx1201", "mfma_f32_16x16x16_f16"])
    assert "gfx1201 has no atom" in capsys.readouterr().err
