"""The strided batched product of cuBLAS: column-major matrices, given by their addresses."""

import ctypes
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

import cupy

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1


class DevicePointer(int):
    """The address of an array's first entry. It keeps the array, so that accesses are checked."""

    def __new__(cls, array):
        pointer = super().__new__(cls, array._values.ctypes.data)
        pointer.array = array
        return pointer


def _view_matrices(dtype, pointer, operation, shape, leading_dimension, stride, batch_count):
    """The matrices of `shape` that cuBLAS addresses from `pointer`, after `operation`."""
    values = cupy._array.operand(pointer.array)
    row_count, column_count = shape[::-1] if operation == CUBLAS_OP_T else shape
    extent = (batch_count - 1) * stride + (column_count - 1) * leading_dimension + row_count
    if values.dtype != dtype or not values.flags.forc:
        raise TypeError(f"cuBLAS was given memory that is not a contiguous array of {dtype}.")
    if leading_dimension < row_count or extent > values.size:
        raise ValueError(f"cuBLAS would address {extent} entries of an array of {values.size}.")
    strides = np.array([stride, 1, leading_dimension]) * values.itemsize
    matrices = as_strided(values, (batch_count, row_count, column_count), strides)
    return matrices.mT if operation == CUBLAS_OP_T else matrices


@np.errstate(all="ignore")
def _multiply_batches(
    scalar, handle, transa, transb, m, n, k, alpha, A, lda, strideA, B, ldb, strideB, beta, C, ldc,
    strideC, batchCount,
):  # fmt: skip
    if (scalar.from_address(alpha).value, scalar.from_address(beta).value) != (1, 0):
        raise NotImplementedError("The emulation supports only alpha=1 and beta=0.")
    view = partial(_view_matrices, np.dtype(scalar), batch_count=batchCount)
    left, right = view(A, transa, (m, k), lda, strideA), view(B, transb, (k, n), ldb, strideB)
    view(C, CUBLAS_OP_N, (m, n), ldc, strideC)[...] = left @ right
    cupy._array.launch("gemmStridedBatched", A.array, B.array, C.array)


sgemmStridedBatched = partial(_multiply_batches, ctypes.c_float)
dgemmStridedBatched = partial(_multiply_batches, ctypes.c_double)
