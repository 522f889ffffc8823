"""The parts of DLPack that NumPy's and CuPy's `from_dlpack` leave out."""

import ctypes
from typing import Any

import numpy as np

from cukern._dtypes import BFLOAT16

HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UINT, _BFLOAT = 1, 4  # DLDataTypeCode
_READ_ONLY, _IS_COPIED = 1, 2  # DLPACK_FLAG_BITMASK_*
_VERSIONED = b"dltensor_versioned"


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, valid while that is, and its flags."""
    name = _name(capsule)
    if name != _VERSIONED:
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_pointer(capsule, name))
    if managed.major != 1:
        raise BufferError(f"an array has DLPack version {managed.major}; expected 1")
    return managed.tensor, managed.flags


def data_address(exporter: Any) -> int:
    """The `data` of an exporter that has no byte offset and needs no stream."""
    capsule = exporter.__dlpack__()
    return _open(capsule)[0].data


class Export:
    """Stands between an exporter and `from_dlpack`, to see what passes."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.on_host = exporter.__dlpack_device__()[0] in HOST_DEVICES
        self.writable = False  # Whether a write to what was exported changes the array.
        self._hides_bfloat16 = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        tensor, flags = _open(capsule)
        self.writable = not flags & (_READ_ONLY | _IS_COPIED)
        if self.on_host and (tensor.code, tensor.bits) == (_BFLOAT, 16):  # NumPy would refuse it.
            tensor.code, self._hides_bfloat16 = _UINT, True
        return capsule

    def to_numpy(self) -> np.ndarray[Any, Any]:
        array = np.from_dlpack(self)
        return array.view(BFLOAT16.numpy) if self._hides_bfloat16 else array
