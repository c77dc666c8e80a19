"""exp(A·Bᵀ)·V in one Triton kernel, which keeps each tile of exp(A·Bᵀ) in registers.

Both matrix products run on tensor cores. Each float32 operand is split into a high and a low
float16 part, and three of the four partial products give about 22 bits. float16 has a narrow range,
so every operand is first scaled by a power of two.
"""

import math

import triton
import triton.language as tl

from karhunen._backend.base import Array, Backend

BLOCK_SIZES = {"BLOCK_A": 128, "BLOCK_B": 64, "BLOCK_V": 32}
"""The rows of A, the rows of B and the columns of V in one tile."""

OPTIONS = {"num_warps": 8, "num_stages": 2, "enable_fp_fusion": True}

_MIN_PROGRAM_COUNT = 1024  # Several for each multiprocessor of a large GPU.
_MIN_STEPS_PER_SPLIT = 16  # Each step takes 32 features of one tile.
_MAX_TILES_PER_SPLIT = 4096  # The most terms that are added in float32.


def compute_exp_product(
    backend: Backend, a: Array, b: Array, v: Array, offset: Array | None, scale: float
) -> Array:
    """`exp_product.compute_plain_product` for float32 operands.

    The rows of B are cut into splits, which run in parallel and are summed in float64.
    """
    xp = backend.xp
    (a_count, width), (b_count, column_count) = a.shape, v.shape
    row_blocks = math.ceil(a_count / BLOCK_SIZES["BLOCK_A"])
    column_blocks = math.ceil(column_count / BLOCK_SIZES["BLOCK_V"])
    tile_count = math.ceil(b_count / BLOCK_SIZES["BLOCK_B"])
    split_tiles = math.ceil(tile_count * row_blocks * column_blocks / _MIN_PROGRAM_COUNT)
    min_tiles = max(1, _MIN_STEPS_PER_SPLIT // math.ceil((width - 2) / 32))
    split_tiles = min(max(split_tiles, min_tiles), _MAX_TILES_PER_SPLIT)
    split_count = math.ceil(tile_count / split_tiles)
    result = backend.empty((split_count, a_count, column_count), xp.float32)
    backend.launch_triton(
        exp_product_kernel,
        (row_blocks, split_count, column_blocks),
        (a, b, v, v[0, :] if offset is None else offset, result),
        (
            a_count,
            b_count,
            column_count,
            0 if offset is None else column_count,
            split_tiles * BLOCK_SIZES["BLOCK_B"],
            2.0 ** round(math.log2(scale)),
            *get_constants(width).values(),
        ),
        OPTIONS,
    )
    return result[0, ...] if split_count == 1 else xp.sum(result, axis=0, dtype=xp.float64)


def get_constants(width: int) -> dict[str, int]:
    """The compile-time arguments for operands of `width` columns, in the kernel's order."""
    feature_block = 16 if width - 2 <= 16 else 32
    return {"FEATURE_COUNT": width - 2, "BLOCK_FEATURES": feature_block, **BLOCK_SIZES}


@triton.jit
def _split_dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """left @ right from float16 parts. The small terms are accumulated first."""
    left_high, right_high = left.to(tl.float16), right.to(tl.float16)
    left_low = (left - left_high.to(tl.float32)).to(tl.float16)
    right_low = (right - right_high.to(tl.float32)).to(tl.float16)
    corrections = tl.dot(left_high, right_low, tl.dot(left_low, right_high))
    return tl.dot(left_high, right_high, corrections)


@triton.jit
def _load_features(
    rows: tl.tensor, features: tl.tensor, scale: tl.tensor, FEATURE_COUNT: tl.constexpr
) -> tl.tensor:
    """Load and scale a block, clamped to float16's range. NaN and infinity become NaN.

    A row that needs clamping is so distant that its exponentials are 0 in any case.
    """
    values = tl.load(rows[:, None] + features[None, :], features[None, :] < FEATURE_COUNT, 0.0)
    return tl.minimum(tl.maximum(values * scale, -60000.0), 60000.0) + values * 0.0


# One compilation serves all sizes, so the check at first use covers every later launch.
@triton.jit(
    do_not_specialize=["a_count", "b_count", "column_count", "offset_count", "split_size"],
    do_not_specialize_on_alignment=["v", "offset"],
)
def exp_product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    v: tl.tensor,
    offset: tl.tensor,
    result: tl.tensor,
    a_count: tl.int32,
    b_count: tl.int32,
    column_count: tl.int32,
    offset_count: tl.int32,
    split_size: tl.int32,
    scale: tl.float32,
    FEATURE_COUNT: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_A: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """result[split] = exp(A·B[split]ᵀ)·V[split], less `offset` in the first split.

    The last two columns of A and B hold the largest terms of the exponent, and are multiplied in
    float32.
    """
    a_indices = tl.program_id(0).to(tl.int64) * BLOCK_A + tl.arange(0, BLOCK_A)
    split = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    features = tl.arange(0, BLOCK_FEATURES)
    is_column = columns < column_count

    # A ragged block repeats its last row. Zero padding would give 0·inf for a distant row.
    a_rows = a + tl.minimum(a_indices, a_count - 1) * (FEATURE_COUNT + 2)
    a_first_term = tl.load(a_rows + FEATURE_COUNT)[:, None]
    a_second_term = tl.load(a_rows + FEATURE_COUNT + 1)[:, None]
    if FEATURE_COUNT <= BLOCK_FEATURES:
        a_features = _load_features(a_rows, features, scale, FEATURE_COUNT)

    total = tl.zeros((BLOCK_A, BLOCK_V), tl.float32)
    first = split * split_size
    for start in range(first, tl.minimum(first + split_size, b_count), BLOCK_B):
        b_indices = start + tl.arange(0, BLOCK_B).to(tl.int64)
        b_rows = b + tl.minimum(b_indices, b_count - 1) * (FEATURE_COUNT + 2)
        if FEATURE_COUNT <= BLOCK_FEATURES:
            b_features = _load_features(b_rows, features, 1 / scale, FEATURE_COUNT)
            exponents = _split_dot(a_features, tl.trans(b_features))
        else:
            exponents = tl.zeros((BLOCK_A, BLOCK_B), tl.float32)
            for feature in range(0, FEATURE_COUNT, BLOCK_FEATURES):
                a_chunk = _load_features(a_rows, feature + features, scale, FEATURE_COUNT)
                b_chunk = _load_features(b_rows, feature + features, 1 / scale, FEATURE_COUNT)
                exponents += _split_dot(a_chunk, tl.trans(b_chunk))
        exponents += a_first_term * tl.load(b_rows + FEATURE_COUNT)[None, :]
        exponents += a_second_term * tl.load(b_rows + FEATURE_COUNT + 1)[None, :]
        is_entry = (b_indices < b_count)[:, None] & is_column[None, :]
        vectors = tl.load(v + b_indices[:, None] * column_count + columns[None, :], is_entry, 0.0)
        # Masking the mantissa rounds each column's largest magnitude down to a power of two.
        bits = tl.max(vectors.to(tl.int32, bitcast=True) & 0x7F800000, axis=0)
        units = tl.maximum(bits.to(tl.float32, bitcast=True), 2.0**-98)[None, :]
        product = _split_dot(tl.exp(exponents) * 2.0**14, vectors * (2.0**14 / units))
        # Tensor cores truncate as they accumulate, so tiles are summed outside them.
        total += product * (units * 2.0**-28)

    offsets = tl.load(offset + columns, columns < tl.where(split == 0, offset_count, 0), 0.0)
    tl.store(
        result + (split * a_count + a_indices[:, None]) * column_count + columns[None, :],
        total - offsets[None, :],
        (a_indices < a_count)[:, None] & is_column[None, :],
    )
