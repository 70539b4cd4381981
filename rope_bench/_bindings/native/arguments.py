"""The harness's values as C takes them."""

import ctypes
from collections.abc import Sequence

import torch

# DLDataTypeCode, by how the name of torch's dtype starts.
_TYPE_CODES = {
    "float8_e4m3fn": 10,
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
}


class _DLTensor(ctypes.Structure):
    """Not torch's own export, whose strides and offset differ from one release to the next."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def c_argument(value: object) -> object:
    match value:
        case torch.Tensor():
            return ctypes.byref(_described(value))
        case int():
            return ctypes.c_int64(value)
        case float():
            return ctypes.c_double(value)
        case tuple():
            return _integers(value)
        case None:
            return None
    raise TypeError(f"C has no type for a {type(value).__name__}")


def _described(tensor: torch.Tensor) -> _DLTensor:
    name = str(tensor.dtype).removeprefix("torch.")
    code = next(code for start, code in _TYPE_CODES.items() if name.startswith(start))
    dtype, layout = (code, 8 * tensor.element_size(), 1), map(_integers, (tensor.shape, tensor.stride()))
    described = _DLTensor(tensor.data_ptr(), *tensor.__dlpack_device__(), tensor.dim(), *dtype, *layout, 0)
    described.owner = tensor  # keeps the memory alive
    return described


def _integers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)
