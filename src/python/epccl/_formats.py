"""The narrow formats as PyTorch holds them. Their sizes come from the library's table."""

import torch
from torch import Tensor

from . import _native
from ._checks import ceil_div, round_up

# In the order of the C API's enums.
QUANTIZERS = (None, "fp8_per_128", "fp8_per_token", "mxfp8", "nvfp4")
SCALE_FORMATS = ("float32", "power_of_two", "ue8m0")

_GROUP_SIZES = dict(zip(QUANTIZERS, _native.GROUP_SIZES, strict=True))  # 0 is the whole row
_SWIZZLE_ROWS, _SWIZZLE_SCALES = 128, 4


def codes_of(quantize: str, hidden: int) -> tuple[int, torch.dtype]:
    """The width and the type of quantised rows."""
    return (ceil_div(hidden, 2), torch.uint8) if quantize == "nvfp4" else (hidden, torch.float8_e4m3fn)


def scale_type(quantize: str, scale_format: str) -> torch.dtype:
    if scale_format == "ue8m0":
        return torch.int32
    if quantize not in ("mxfp8", "nvfp4"):
        return torch.float32
    return torch.float8_e4m3fn if (quantize, scale_format) == ("nvfp4", "float32") else torch.float8_e8m0fnu


def scale_count(quantize: str, scale_format: str, hidden: int) -> int:
    return _native.scale_count(QUANTIZERS.index(quantize), SCALE_FORMATS.index(scale_format), hidden)


def swizzled_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], round_up(shape[-2], _SWIZZLE_ROWS), round_up(shape[-1], _SWIZZLE_SCALES)


def _unswizzle(scales: Tensor) -> Tensor:
    rows, count = scales.shape[-2:]
    blocks = scales.view(*scales.shape[:-2], rows // _SWIZZLE_ROWS, count // _SWIZZLE_SCALES, 32, 4, 4)
    return blocks.transpose(-4, -2).reshape(scales.shape)


def _widen_scales(scales: Tensor, swizzled: bool) -> Tensor:
    if scales.dtype == torch.float32:
        return scales
    if scales.dtype == torch.int32:
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=scales.device)
        codes = (scales.unsqueeze(-1) >> shifts & 0xFF).flatten(-2)
    else:
        codes = scales.view(torch.uint8)
    if swizzled:
        codes = _unswizzle(codes)
    if scales.dtype == torch.float8_e4m3fn:
        return codes.view(scales.dtype).float()
    # Either end of the range has a bit of mantissa: 2^-127 is subnormal, and 0xFF is NaN.
    exponents = codes.int()
    return (exponents << 23 | (exponents % 0xFF == 0).int() << 22).view(torch.float32)


def _widen_fp4(rows: Tensor) -> Tensor:
    codes = torch.stack((rows & 0xF, rows >> 4), -1).flatten(-2)
    # An e2m1 is an e4m3 whose exponent lacks its top bits, and whose bias is 6 less.
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 2**6


def dequantize(rows: Tensor, scales: Tensor, quantize: str, hidden: int, swizzled: bool) -> Tensor:
    """As float32, and without a global scale."""
    values = _widen_fp4(rows)[..., :hidden] if quantize == "nvfp4" else rows.float()
    factors, group = _widen_scales(scales, swizzled)[..., : rows.shape[-2], :], _GROUP_SIZES[quantize]
    return values * (factors.repeat_interleave(group, -1)[..., :hidden] if group else factors[..., :1])
