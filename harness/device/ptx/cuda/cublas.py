"""cuBLAS's matrix products, computed by torch. Matrices are stored by columns."""

import ctypes
from typing import NamedTuple

import torch

from harness.device.faults import DeviceFault, FaultKind
from harness.device.ptx.cuda.signatures import Word, put_word
from harness.device.ptx.launch import CudaDevice, unobserved

_INVALID_VALUE = 7
_F32, _F64, _F16 = 0, 1, 2
_DTYPES = {
    _F32: torch.float32,
    _F64: torch.float64,
    _F16: torch.float16,
    3: torch.int8,
    10: torch.int32,
    14: torch.bfloat16,
}
"""By `cudaDataType`."""
_COMPUTED_IN = {
    64: _F16,
    65: _F16,
    70: _F64,
    71: _F64,
    72: 10,
    73: 10,
    **dict.fromkeys((68, 69, 74, 75, 77), _F32),
}
"""By `cublasComputeType_t`. It is also the type of the two factors."""


class _Matrix(NamedTuple):
    address: int
    type: int
    leading: int
    stride: int = 0
    is_transposed: int = 0


class Cublas:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def current_handle(self) -> int:
        return 1

    def create(self, found: Word) -> None:
        put_word(found, self.current_handle())

    def get_stream(self, _: Word, found: Word) -> None:
        put_word(found, torch.cuda.current_stream().stream_id)

    def _nothing_to_do(self) -> None:
        pass

    destroy = set_stream = set_math_mode = _nothing_to_do

    def gemm_strided_batched_ex(
        self, _: Word, turns_a: int, turns_b: int, m: int, n: int, k: int, alpha: Word,
        a: Word, a_type: int, a_leading: int, a_stride: Word,
        b: Word, b_type: int, b_leading: int, b_stride: Word,
        beta: Word, c: Word, c_type: int, c_leading: int, c_stride: Word, batch: int, computed_in: int,
    ) -> int | None:  # fmt: skip
        matrices = (
            _Matrix(a, a_type, a_leading, a_stride, turns_a),
            _Matrix(b, b_type, b_leading, b_stride, turns_b),
            _Matrix(c, c_type, c_leading, c_stride),
        )
        factor_type = _COMPUTED_IN.get(computed_in, computed_in)
        if not {factor_type, a_type, b_type, c_type} <= _DTYPES.keys():
            raise self._device.refusal("a product of cuBLAS in these types")
        shapes = ((m, k), (k, n), (m, n))
        is_too_narrow = (
            each.leading < max(shape[bool(each.is_transposed)], 1)
            for each, shape in zip(matrices, shapes, strict=True)
        )
        if min(m, n, k, batch) < 0 or any(is_too_narrow):
            return _INVALID_VALUE
        if not m * n * batch:
            return None
        if self._device.monitor.runs_corners_only:
            return None  # No result means anything at that size.
        with unobserved():
            kinds = (FaultKind.STRAY_READ, FaultKind.STRAY_READ, FaultKind.STRAY_WRITE)
            left, right, out = map(self._tensor, matrices, shapes, (batch,) * 3, kinds)
            scale, kept = (_at(each, 1, _DTYPES[factor_type]).item() for each in (alpha, beta))
            product = scale * (left.double() @ right.double())
            out.copy_(product + kept * out.double() if kept else product)
        return None

    def _tensor(self, matrix: _Matrix, shape: tuple[int, int], batch: int, kind: FaultKind) -> torch.Tensor:
        dtype = _DTYPES[matrix.type]
        sizes = (batch, *shape)
        strides = (matrix.stride, *((matrix.leading, 1) if matrix.is_transposed else (1, matrix.leading)))
        count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        block = self._device.library.block_at(matrix.address)
        if not all(sizes):
            return torch.empty(sizes, device="cpu")
        if block is None or matrix.stride < 0 or matrix.address + count * dtype.itemsize > sum(block):
            detail = f"a matrix of {shape[0]} by {shape[1]} does not lie within one tensor"
            self._device.monitor.fault(
                DeviceFault(kind, "a product of cuBLAS", "outside its tensor", detail, ())
            )
            return torch.full(sizes, torch.nan, device="cpu")
        return _at(matrix.address, count, dtype).as_strided(sizes, strides)

    def gemm_ex(
        self, _: Word, turns_a: int, turns_b: int, m: int, n: int, k: int, alpha: Word,
        a: Word, a_type: int, a_leading: int, b: Word, b_type: int, b_leading: int,
        beta: Word, c: Word, c_type: int, c_leading: int, computed_in: int,
    ) -> int | None:  # fmt: skip
        factors = (a, a_type, a_leading, 0, b, b_type, b_leading, 0)
        return self.gemm_strided_batched_ex(
            0, turns_a, turns_b, m, n, k, alpha, *factors, beta, c, c_type, c_leading, 0, 1, computed_in
        )

    @staticmethod
    def _of_type(kind: int) -> tuple[object, object]:
        """The plain and the batched product in one type."""

        def batched(
            self: "Cublas", _: Word, turns_a: int, turns_b: int, m: int, n: int, k: int, alpha: Word,
            a: Word, a_leading: int, a_stride: Word, b: Word, b_leading: int, b_stride: Word,
            beta: Word, c: Word, c_leading: int, c_stride: Word, batch: int,
        ) -> int | None:  # fmt: skip
            factors = (a, kind, a_leading, a_stride, b, kind, b_leading, b_stride)
            return self.gemm_strided_batched_ex(
                0, turns_a, turns_b, m, n, k, alpha, *factors, beta, c, kind, c_leading, c_stride, batch, kind
            )

        def plain(
            self: "Cublas", _: Word, turns_a: int, turns_b: int, m: int, n: int, k: int, alpha: Word,
            a: Word, a_leading: int, b: Word, b_leading: int, beta: Word, c: Word, c_leading: int,
        ) -> int | None:  # fmt: skip
            factors = (a, a_leading, 0, b, b_leading, 0)
            return batched(self, 0, turns_a, turns_b, m, n, k, alpha, *factors, beta, c, c_leading, 0, 1)

        return plain, batched

    sgemm, sgemm_strided_batched = _of_type(_F32)
    dgemm, dgemm_strided_batched = _of_type(_F64)
    hgemm, hgemm_strided_batched = _of_type(_F16)


def _at(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype=dtype)
