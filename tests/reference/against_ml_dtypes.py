"""Checks the reference's narrow formats against the header's formulas, worked with ml_dtypes' conversions.

Usage: against_ml_dtypes.py QUANTIZE_ROWS
"""

import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np

E4M3, E2M1, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
TYPES = {6: np.float16, 9: ml_dtypes.bfloat16}  # by ncclDataType_t
FP8_PER_128, MXFP8, NVFP4 = 1, 3, 4
PLAIN, POWER_OF_TWO, PACKED = range(3)
MOST = np.finfo(np.float32).max
POWERS = np.arange(255, dtype=np.uint8).view(E8M0).astype(np.float32)


def make_rows(dtype, hidden):
    """Every bit pattern, among its neighbours and among strangers; and then groups that are mostly zero."""
    random, patterns = np.random.default_rng(0), np.arange(1 << 16, dtype=np.uint16)
    nearby = (patterns & 0x7FFF ^ random.integers(0, 1 << 10, len(patterns), np.uint16)) | patterns << 15
    sparse = np.where(random.random(len(patterns)) < 0.03, random.permutation(patterns), patterns & 0x8000)
    special = np.array([np.inf, -np.inf, np.nan, -0.0, 448, 6], dtype).view(np.uint16)
    spiked = np.where(random.random(len(patterns)) < 0.02, random.choice(special, len(patterns)), nearby)
    bits = np.concatenate([patterns, random.permutation(patterns), nearby, sparse, spiked])
    return np.pad(bits, (0, -len(bits) % hidden)).view(dtype).reshape(-1, hidden)


def convert(values, dtype):
    limit = np.float32(ml_dtypes.finfo(dtype).max)
    codes = values.clip(-limit, limit).astype(dtype).view(np.uint8)
    return np.where(np.isnan(values), np.uint8(0x7F), codes)


def power_at_least(values):
    exponents = np.searchsorted(POWERS, values).astype(np.uint8)
    return exponents, POWERS[exponents]


def to_fp8(groups, largest, quantize, scale_format):
    largest = largest.clip(np.float32(0 if quantize == MXFP8 else 1e-4), MOST)
    if quantize != MXFP8 and scale_format == PLAIN:
        return convert(groups * (np.float32(448) / largest), E4M3), largest / np.float32(448)
    exponents, scales = power_at_least(largest / np.float32(448))
    return convert(
        groups / scales, E4M3
    ), exponents if quantize == MXFP8 or scale_format == PACKED else scales


def to_fp4(groups, largest, scale_format, g):
    spoilt = np.isnan(groups).any(2, keepdims=True)
    if scale_format == PLAIN:
        scales = np.where(spoilt, np.uint8(0x7F), convert(largest * (g / np.float32(6)), E4M3))
        values = groups * np.minimum(g / scales.view(E4M3).astype(np.float32), MOST)
        return np.where(spoilt | (scales == 0), np.uint8(0), convert(values, E2M1)), scales
    exponents, powers = power_at_least(np.minimum(largest, MOST) / np.float32(6))
    return np.where(spoilt, np.uint8(0), convert(groups / powers, E2M1)), np.where(
        spoilt, np.uint8(0xFF), exponents
    )


def pad(rows, multiple):
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)))


def expected(rows, quantize, scale_format, g):
    size = {FP8_PER_128: 128, MXFP8: 32, NVFP4: 16}[quantize]
    groups = pad(rows.astype(np.float32), size).reshape(len(rows), -1, size)
    largest = np.where(np.isnan(groups), np.float32(0), np.abs(groups)).max(2, keepdims=True)
    if quantize == NVFP4:
        codes, scales = to_fp4(groups, largest, scale_format, np.float32(g))
    else:
        codes, scales = to_fp8(groups, largest, quantize, scale_format)
    codes, scales = codes.reshape(len(rows), -1)[:, : rows.shape[1]], scales[..., 0].copy().view(np.uint8)
    if quantize == NVFP4:
        codes = pad(codes, 2)[:, ::2] | pad(codes, 2)[:, 1::2] << 4
    return np.hstack([codes, pad(scales, 4 if scale_format == PACKED else 1)])


def main(program):
    formats = [(*pair, 1) for pair in itertools.product((FP8_PER_128, MXFP8, NVFP4), range(3))]
    formats += [(NVFP4, PLAIN, g) for g in (2688 / 3.7, 1e-3, 3e38)]
    np.seterr(all="ignore")
    for (code, dtype), hidden, how in itertools.product(TYPES.items(), (128, 165), formats):
        rows = make_rows(dtype, hidden)
        command = [program, *map(str, (code, *how, hidden))]
        found = subprocess.run(command, input=rows.tobytes(), stdout=subprocess.PIPE, check=True).stdout
        found = np.frombuffer(found, np.uint8).reshape(len(rows), -1)
        np.testing.assert_array_equal(found, expected(rows, *how), " ".join(command), strict=True)


if __name__ == "__main__":
    main(sys.argv[1])
