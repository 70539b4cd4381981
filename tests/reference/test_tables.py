"""The table-driven functions against onnxruntime, complex numbers and their own definitions."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from rope_reference import (
    batched_rotary_position_embedding,
    complex_mul,
    fused_partial_rope,
    rotate,
    rotate_transpose,
)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def run_onnx(domain, inputs, **attributes):
    node = helper.make_node("RotaryEmbedding", list(inputs), ["y"], domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    graph = helper.make_graph([node], "rope", declared, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


@pytest.mark.parametrize("width", [16, 6])
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(("domain", "order"), [("", "x cos sin ids"), ("com.microsoft", "x ids cos sin")])
def test_rotate_matches_onnxruntime(domain, order, pairing, width):
    x, (cos, sin) = normal(2, 3, 5, 16).astype(np.float32), normal(2, 40, width // 2).astype(np.float32)
    ids = np.random.default_rng(0).integers(0, 40, (2, 5))
    arrays = {"x": x, "cos": cos, "sin": sin, "ids": ids}
    inputs = {name: arrays[name] for name in order.split()}
    want = run_onnx(
        domain, inputs, interleaved=int(pairing == "adjacent"), rotary_embedding_dim=width, num_heads=3
    )
    y = rotate(x.swapaxes(1, 2), cos[ids, None], sin[ids, None], pairing=pairing)
    np.testing.assert_allclose(y.swapaxes(1, 2), want, rtol=0, atol=1e-6)


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize("output_pairing", ["half", "adjacent"])
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_the_transpose_is_the_transposed_matrix(pairing, output_pairing, conjugate):
    options = dict(zip(["cos", "sin", "second_cos", "second_sin"], normal(4, 3), strict=True))
    options.update(pairing=pairing, output_pairing=output_pairing, conjugate=conjugate, rotary_start=1)
    identity = np.eye(9)[None, None]
    np.testing.assert_array_equal(
        rotate_transpose(identity, **options)[0, 0], rotate(identity, **options)[0, 0].T
    )


def test_other_channels_are_copied_and_the_input_is_left_alone():
    x = np.array([[[[np.nan, 1.0, 2.0, -0.0, np.inf]]]])
    y = rotate(x, [0.0], [1.0], rotary_start=1)
    assert y.tobytes() == np.array([np.nan, -2.0, 1.0, -0.0, np.inf]).tobytes()
    assert x[0, 0, 0, 1] == 1


@pytest.mark.parametrize("one_row", [False, True])
@pytest.mark.parametrize(("interleaved", "partner"), [(False, [2, 3, 0, 1]), (True, [1, 0, 3, 2])])
def test_ck_tile_reference(interleaved, partner, one_row):
    x, (cos, sin) = normal(2, 3, 7), normal(2, 5, 2)
    want = x.copy()
    for token, channel in np.ndindex(3, 4):
        at = 0 if one_row else token, channel // 2 if interleaved else channel % 2
        other = x[:, token, partner[channel]] * np.sign(channel - partner[channel])
        want[:, token, channel] = x[:, token, channel] * cos[at] + other * sin[at]
    np.testing.assert_array_equal(batched_rotary_position_embedding(x, cos, sin, interleaved, one_row), want)


def test_paddle_reads_both_halves_of_its_tables():
    x, (cos, sin) = normal(2, 3, 4, 9), normal(2, 1, 3, 1, 6)
    u, v = x[..., 3::2], x[..., 4::2]
    span = np.concatenate([u, v], -1) * cos + np.concatenate([-v, u], -1) * sin
    np.testing.assert_array_equal(fused_partial_rope(x, cos, sin), np.concatenate([x[..., :3], span], -1))


@pytest.mark.parametrize("conj", [False, True])
def test_complex_mul_broadcasts_both_sides(conj):
    a, b = normal(3, 1, 4, 2), normal(5, 1, 2)
    z, w = a.view(complex), b.view(complex)
    np.testing.assert_allclose(
        complex_mul(a, b, conj), (z * (w.conj() if conj else w)).view(float), atol=1e-15
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rotate(x, [1] * 3, [0] * 3), "do not fit"),
        (lambda x: rotate(x, [1], [0], rotary_start=-2), "rotary_start"),
        (lambda x: rotate(x, [1], [0], pairing="neox"), "'neox'"),
        (lambda x: rotate(x, normal(3, 2), normal(3, 2)), "does not broadcast"),
        (lambda x: rotate(x * 1j, [1], [0]), "real numbers"),
        (lambda x: batched_rotary_position_embedding(x[:, :, 0], [[1]], [[0]], True), "at least 3 rows"),
        (lambda x: fused_partial_rope(x, x[..., :3], x[..., :3]), "must be even"),
        (lambda x: complex_mul(x, x), "real, imaginary"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(1, 3, 1, 4))


def test_the_oracle_imports_no_framework():
    script = "import sys, rope_reference; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "rope_bench"} & set(loaded.split())
