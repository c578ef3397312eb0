"""Flash attention in Python, under every pipeline that the library's attention has."""

import math

import numpy as np
import pytest

import rocke
import rocke.lang as rk
from helpers.arrays import F16, nans, normal
from helpers.attention import seeded
from helpers.devices import shuffled
from rocke import reference

QUERIES, KEYS, DIM = 128, 32, 64


def weigh(scores, step, keys, top, total):
    scores = scores * (math.log2(math.e) / math.sqrt(DIM))
    scores = rk.where(step * KEYS + rk.arange(KEYS) < keys, scores, -math.inf)
    higher = rk.maximum(top, scores.max(axis=1, keepdims=True))
    shrink, weights = rk.exp2(top - higher), rk.exp2(scores - higher)
    return weights.to(rk.f16), shrink, higher, total * shrink + weights.sum(axis=1, keepdims=True)


@rk.kernel
def flash(
    q: rk.Tensor[2],
    k: rk.Tensor[2],
    v: rk.Tensor[2],
    out: rk.Tensor[2],
    SCHEDULE: rk.Const[str],
    STAGES: rk.Const[int],
    COPY: rk.Const[str],
    ALTERNATE: rk.Const[bool] = False,
    VALUES: rk.Const[str] = "late",
):
    rk.waves(8)
    for first, _ in rk.tiles(q.shape, (QUERIES, DIM), persistent=True):

        def windows(step, first=first):
            at = (step * KEYS, 0)
            query = q.window((first, 0), (QUERIES, DIM))
            return query, k.window(at, (KEYS, DIM)), v.window(at, (KEYS, DIM))

        top, total = rk.full((QUERIES, 1), -1e38), rk.zeros((QUERIES, 1))
        sums, weights = rk.zeros((QUERIES, DIM)), rk.zeros((QUERIES, KEYS), rk.f16)
        for step, query, key, value in rk.pipeline(
            rk.cdiv(k.shape[0], KEYS),
            windows,
            SCHEDULE,
            STAGES,
            COPY,
            alternate=ALTERNATE,
            supply=("once", "each", VALUES),
        ):
            if key is not None:
                scores = query @ key.T
                rk.release(key)
            if VALUES == "late" and value is not None:
                sums = rk.mma(weights, value, sums)
                rk.release(value)
            if key is not None:
                weights, shrink, top, total = weigh(scores, step, k.shape[0], top, total)
                sums = sums * shrink
            if VALUES == "each":
                sums = rk.mma(weights, value, sums)
        out.store((first, 0), sums * rk.where(total > 0, 1 / total, 0))


# The schedule, the stages, the copy engine, whether groups alternate, and the supply of v.
CDNA = [
    ("lockstep", 1, "registers", False, "late"),
    ("lockstep", 4, "direct", False, "each"),
    ("pingpong", 2, "registers", False, "late"),
    ("pingpong", 3, "direct", False, "late"),
]
RDNA = [("lockstep", 3, "registers", False, "each"), ("pingpong", 2, "registers", False, "late")]
PIPELINES = {
    "gfx942": CDNA[::2],
    "gfx950": CDNA,
    "gfx1151": RDNA[:1],
    "gfx1201": RDNA,
    "sm_90a": [
        ("lockstep", 1, "registers", False, "late"),
        ("lockstep", 3, "async", False, "late"),
        ("lockstep", 3, "tma", False, "late"),
        ("specialized", 1, "tma", False, "each"),
        ("specialized", 2, "tma", True, "late"),
        ("specialized", 3, "async", False, "each"),
        ("specialized", 2, "async", True, "late"),
        ("specialized", 2, "registers", True, "each"),
    ],
}
NAMES = ("SCHEDULE", "STAGES", "COPY", "ALTERNATE", "VALUES")


def test_flash_attention_is_right_under_every_pipeline(device):
    random = seeded("flash")
    for choice in PIPELINES[rocke.device(device).arch]:
        for keys in (20, 170):
            q, k, v = (normal(random, (n, DIM), F16) for n in (150, keys, keys))
            out = nans(q.shape, F16)
            flash(q, k, v, out, **dict(zip(NAMES, choice)), device=shuffled(device))
            whole = (x[None, :, None] for x in (out, q, k, v))
            assert reference.attention_error(*whole) <= 1, (choice, keys)


@pytest.mark.parametrize("choice", PIPELINES["sm_90a"], ids=str)
def test_each_choice_gives_its_own_instructions(choice):
    schedule, _, copy, alternate, _ = choice
    forms = dict.fromkeys(("q", "k", "v", "out"), "f16:nu:8:tma")
    text = str(flash.build("sm_90a", **dict(zip(NAMES, choice)), **forms))
    assert ("wgmma" in text) == (schedule == "specialized")
    assert ("tma_load" in text) == (copy == "tma")
    assert ("arrive_named" in text) == alternate
    assert copy != "async" or "copy_async " in text


@rk.kernel
def rounds(x: rk.Tensor[2], out: rk.Tensor[2], n: int):
    def windows(step):
        return [x.window((step * 16, 0), (16, 64))] * 3

    digits = rk.zeros((16, 64), rk.i32)
    for _, once, each, late in rk.pipeline(n, windows, supply=("once", "each", "late")):
        for tile in (once, each, late):
            digits = digits * 4 + (0 if tile is None else tile)
    out.store((0, 0), digits)


@pytest.mark.parametrize(("steps", "digits"), [(0, "0"), (1, "110101"), (3, "110121132103")])
def test_each_round_has_the_tiles_that_its_supplies_say(device, steps, digits):
    x = np.repeat(np.int32([1, 2, 3]), 16 * 64).reshape(48, 64)
    out = np.full((16, 64), -1, np.int32)
    rounds(x, out, steps, device=shuffled(device))
    assert (out == int(digits, 4)).all()


@rk.kernel
def released(x: rk.Tensor[2], out: rk.Tensor[2], SCHEDULE: rk.Const[str]):
    rk.waves(8)
    sums = rk.zeros((32, 64))
    for _, tile in rk.pipeline(5, lambda i: x.window((i * 32, 0), (32, 64)), SCHEDULE):
        sums += tile
        rk.release(tile)
        sums *= 2
    out.store((0, 0), sums)


def test_a_release_alone_ends_the_turn(device):
    x = np.arange(160 * 64, dtype=np.float32).reshape(160, 64)
    out = nans((32, 64), np.float32)
    schedule = "specialized" if rocke.device(device).arch == "sm_90a" else "pingpong"
    released(x, out, schedule, device=shuffled(device))
    np.testing.assert_array_equal(out, np.tensordot([32, 16, 8, 4, 2], x.reshape(5, 32, 64), 1))


def test_alternating_groups_cannot_meet_at_a_barrier():
    @rk.kernel
    def kernel(x: rk.Tensor[2]):
        rk.waves(8)
        for _ in rk.pipeline(4, lambda i: x.window((0, 0), (8, 32)), "specialized", alternate=True):
            rk.sync()

    with pytest.raises(ValueError, match="in an alternating loop some waves run a step behind"):
        kernel.build("sm_90a", x="f32:nu:4:tma")
