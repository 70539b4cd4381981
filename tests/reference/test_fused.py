import numpy as np
import pytest
import torch

from rope_reference import paged_store, quantize_fp8, rms_norm
from rope_reference._bound import fp8_gap

X = np.random.default_rng(0).normal(size=(2, 3, 4, 10))
CODES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
FINITE = np.unique(CODES[np.isfinite(CODES)])
TIES = (FINITE[1:] + FINITE[:-1]) / 2


@pytest.mark.parametrize(("over", "width"), [("head", 10), ("token", 40)])
def test_the_norm_is_torchs(over, width):
    weight, rows = np.linspace(-1, 1, width), torch.from_numpy(X).reshape(-1, width)
    theirs = torch.nn.functional.rms_norm(rows, (width,), torch.from_numpy(weight + 1), 0.01)
    np.testing.assert_allclose(
        rms_norm(X, weight, eps=0.01, offset=1, over=over).ravel(), theirs.flatten(), 1e-14
    )


def test_fp8_is_torchs_on_every_code_and_tie_and_saturates():
    values = np.concatenate([FINITE, TIES, TIES * 1.001, TIES * 0.999])
    theirs = torch.from_numpy(values).float().to(torch.float8_e4m3fn).double().numpy()
    np.testing.assert_array_equal(quantize_fp8(values * 4, 4.0), theirs)
    assert quantize_fp8(1.3, 1.0).tolist() == 1.25
    np.testing.assert_array_equal(
        quantize_fp8([470, -np.inf, np.nan], 1.0, multiply=True), [448, -448, np.nan]
    )


def test_the_gap_is_zero_for_the_nearest_value_alone():
    exact = np.concatenate([TIES * 1.001, TIES * 0.999, [1e4, -1e4]])[:, None]
    nearest = quantize_fp8(exact, 1.0) == FINITE
    np.testing.assert_array_equal(fp8_gap(np, exact, FINITE) == 0, nearest)
    assert (fp8_gap(np, TIES, FINITE[1:]) == 0).all() and (fp8_gap(np, TIES, FINITE[:-1]) == 0).all()


def test_the_store_writes_its_slots_and_no_more():
    cache = paged_store(np.zeros((3, 3, 4, 10)), X, [8, 0, -1, 4, -1, 3])
    np.testing.assert_array_equal(cache[[2, 0, 1, 1], [2, 0, 1, 0]], X.reshape(6, 4, 10)[[0, 1, 3, 5]])
    assert np.count_nonzero(cache) == 4 * 40


@pytest.mark.parametrize("slots", [[0, 0, 1, 2, 3, 4], [9, 0, 1, 2, 3, 4], [0, 1], [-2, 0, 1, 2, 3, 4]])
def test_bad_slots_are_refused(slots):
    with pytest.raises(ValueError, match="slots must"):
        paged_store(np.zeros((3, 3, 4, 10)), X, slots)
