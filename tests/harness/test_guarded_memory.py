"""Guarded buffers: where their canaries lie, and when they are given back."""

import gc

import pytest
import torch

from rope_bench._devices.choosing import device_named
from rope_bench._operands import memory
from rope_bench._operands.layouts import Placement
from rope_bench._operands.memory import Buffer, Guarding

ROWS, WIDTH = 512, 128
LENGTH = ROWS * WIDTH


@pytest.mark.parametrize(
    ("shape", "strides", "solid"),
    [
        ((3, 4), (4, 1), True),
        ((3, 4), (1, 3), True),
        ((3, 1, 4), (4, 99, 1), True),
        ((3, 4), (5, 1), False),
        ((3, 4), (0, 1), False),
        ((0, 4), (4, 1), False),
        ((2, 2, 2), (1, 1, 5), False),  # as many elements as it spans, but some twice
    ],
)
def test_a_view_is_solid_only_if_it_holds_all_that_it_spans(shape, strides, solid):
    assert Placement(shape, strides).is_solid is solid


@pytest.mark.parametrize(
    ("strides", "offset", "element", "place"),
    [
        ((WIDTH, 1), 0, -1, "1 elements before q"),
        ((1, ROWS), 0, LENGTH, "past the end of q"),
        ((WIDTH, 1), 1, -1, "in a gap of the strided view q (element 0 "),
        ((WIDTH + 1, 1), 0, WIDTH, f"in a gap of the strided view q (element {WIDTH} "),
    ],
)
def test_a_write_beside_a_large_view_shows(strides, offset, element, place):
    device = device_named("cpu")
    buffer = Buffer({"q": Placement((ROWS, WIDTH), strides, offset)}, torch.float32, device, Guarding(), 0)
    view = buffer.views["q"].fill_(1)
    assert buffer.first_damage(device.tensors) is None
    view.as_strided((1,), (1,), view.storage_offset() + element).fill_(1)
    assert buffer.first_damage(device.tensors).place.startswith(place)


def test_a_functions_buffers_do_not_wait_for_the_garbage_collector(cli, kernels, lengths):
    path = kernels("")
    gc.collect()
    before, was_enabled = len(memory._live), gc.isenabled()
    gc.disable()
    try:
        assert cli("verify", "-b", f"{path}:right", "-s", lengths(4), "--no-isolate").status == 0
        assert len(memory._live) == before
    finally:
        if was_enabled:
            gc.enable()
