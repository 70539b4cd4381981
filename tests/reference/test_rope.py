"""Rope against mpmath, the algebra of rotations, and ggml's modes."""

import dataclasses
import math

import mpmath
import numpy as np
import pytest

from rope_reference import Rope

SEEDS = range(20)


def random_rope(rng, **fixed):
    pairs, start, rest = rng.integers(1, 9), rng.integers(0, 4), rng.integers(0, 4)
    options = {
        "inv_freq": 10 ** rng.uniform(-6, 1, pairs),
        "rotary_start": start,
        "pairing": rng.choice(["half", "adjacent"]),
        "output_pairing": rng.choice(["half", "adjacent"]),
        "pair_axis": rng.integers(0, 3, pairs),
        "magnitude": rng.uniform(0.5, 2),
        "conjugate": rng.random() < 0.5,
    }
    rope = Rope(start + 2 * pairs + rest, **options | fixed)
    return rope, rng.normal(size=(2, 2, 5, 3, rope.head_dim)), rng.integers(-(2**40), 2**40, (2, 3, 2, 5))


def test_angles_match_mpmath_at_huge_and_negative_positions():
    inv_freq = [1.0, 0.7498942093324559, 1e-4, 3e-9, 0.0, -0.3, math.pi, 1234.5]
    positions = [0, 1, -1, 4095, 2**24 + 1, 2**31 - 1, 2**31, -(2**31), 2**53 + 1, -(2**63), 2**63 - 1]
    x = np.broadcast_to([1.0, 0.0] * 8, (1, len(positions), 1, 16))
    y = Rope(16, inv_freq=inv_freq, pairing="adjacent").apply(x, [positions])
    with mpmath.workdps(60):
        want = [
            [float(f(p * mpmath.mpf(w))) for w in inv_freq for f in (mpmath.cos, mpmath.sin)]
            for p in positions
        ]
    np.testing.assert_allclose(y[0, :, 0], want, rtol=0, atol=2e-15)


@pytest.mark.parametrize("seed", SEEDS)
def test_rotations_compose(seed):
    rope, (x, _), (p, q) = random_rope(np.random.default_rng(seed), magnitude=1, output_pairing=None)
    np.testing.assert_allclose(rope.apply(rope.apply(x, p), q), rope.apply(x, p + q), rtol=0, atol=1e-14)


@pytest.mark.parametrize("seed", SEEDS)
def test_backward_is_the_transpose(seed):
    rope, (x, grad), (p, _) = random_rope(np.random.default_rng(seed))
    forward, backward = np.vecdot(rope.apply(x, p), grad), np.vecdot(x, rope.backward(grad, p))
    np.testing.assert_allclose(forward, backward, rtol=0, atol=1e-13)


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_depend_on_relative_position_alone(seed):
    rope, (q, k), (m, n) = random_rope(np.random.default_rng(seed))
    far, near = (
        np.vecdot(rope.apply(q, m), rope.apply(k, n)),
        np.vecdot(rope.apply(q, m - n), rope.apply(k, 0 * n)),
    )
    np.testing.assert_allclose(far, near, rtol=0, atol=1e-13)


def test_positions_without_axes_drive_every_pair_and_one_row_serves_the_batch():
    rope, (x, _), (p, _) = random_rope(np.random.default_rng(0))
    np.testing.assert_array_equal(rope.apply(x, p[0, :1]), rope.apply(x, np.broadcast_to(p[0, 0], p.shape)))


def test_a_rope_is_a_frozen_value():
    inv_freq = np.array([1.0, 0.1])
    rope = Rope(4, inv_freq=inv_freq)
    inv_freq[0] = 2
    assert {rope} == {Rope(4, inv_freq=[1, 0.1])}
    assert dataclasses.replace(rope, conjugate=True) != rope
    with pytest.raises(ValueError, match="read-only"):
        rope.inv_freq[0] = 2


@pytest.mark.parametrize(
    ("mode", "n_dims", "sections", "axes", "rungs"),
    [
        (0, 16, None, [0] * 8, range(8)),
        (2, 8, [1, 1, 1, 1], [0] * 4, range(4)),
        (8, 16, [2, 1, 0, 2], [0, 0, 1, 3, 3, 0, 0, 1], range(8)),
        (40, 16, [4, 2, 2, 0], [0, 1, 2, 0, 1, 2, 0, 3], range(8)),
        (24, 8, [3, 2, 1, 1], [0, 0, 0, 1, 1, 2, 3, 0], [0, 1, 2, 0, 1, 0, 0, 0]),
    ],
)
def test_ggml_modes(mode, n_dims, sections, axes, rungs):
    factors = np.arange(1.0, len(axes) + 1)
    rope = Rope.from_ggml(
        16, mode=mode, n_dims=n_dims, sections=sections, freq_scale=0.5, freq_factors=factors
    )
    assert (rope.pairing, rope.pair_axis.tolist()) == ("half" if mode else "adjacent", axes)
    np.testing.assert_allclose(rope.inv_freq, 0.5 * 1e4 ** (-2 * np.array(rungs) / n_dims) / factors)


def test_ggml_yarn_equals_transformers_yarn():
    block = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 2048}
    want = Rope.from_transformers({"head_dim": 64, "rope_parameters": block})
    rope = Rope.from_ggml(
        80, mode=2, n_dims=64, freq_scale=0.25, ext_factor=1, attn_factor=2, n_ctx_orig=2048, n_offs=16
    )
    np.testing.assert_allclose(rope.inv_freq, want.inv_freq, rtol=1e-15)
    assert (rope.rotary_start, rope.magnitude) == (16, pytest.approx(2 * want.magnitude))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": 1}, "mode must be one of"),
        ({"n_dims": 7}, "n_dims must be even"),
        ({"n_dims": 18}, "must fit"),
        ({"n_offs": 1}, "n_offs 1 must be even"),
        ({"mode": 8}, "sections"),
        ({"mode": 24, "n_dims": 4}, "half of head_dim"),
        ({"ext_factor": 1}, "n_ctx_orig"),
        ({"freq_factors": [1, 2]}, "freq_factors must hold 4"),
    ],
)
def test_senseless_ggml_arguments_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Rope.from_ggml(16, **{"mode": 2, "n_dims": 8} | change)


@pytest.mark.parametrize(
    ("shape", "positions", "message"),
    [
        ((1, 2, 4), [[0, 1]], "x must be"),
        ((1, 2, 1, 6), [[0, 1]], "head_dim 4"),
        ((1, 2, 1, 4), [[0.0, 1.0]], "integers"),
        ((1, 2, 1, 4), [[0, 1, 2]], "positions must be"),
        ((1, 2, 1, 4), [[[0, 1]]], "2 axes"),
    ],
)
def test_misshapen_inputs_are_refused(shape, positions, message):
    with pytest.raises(ValueError, match=message):
        Rope(4, inv_freq=[1, 0.1], pair_axis=[0, 1]).apply(np.zeros(shape), positions)
