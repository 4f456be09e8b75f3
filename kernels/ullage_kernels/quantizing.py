"""The formats to which weights can be quantised as they load, and how each chooses its codes."""

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

INT8 = QuantizedFormat(codes="uint8", scales=(Factor(torch.float16, 32),), zero=128)
INT4 = QuantizedFormat(codes="uint4", scales=(Factor(torch.float16, 32),), zero=8)
INT4_VOCABULARY = INT8
"""For the embedding and the head beside INT4 layers, since 4 bits there would cost the most accuracy."""
FP8 = QuantizedFormat(codes="e4m3", scales=(Factor(torch.float32, 0),))


def quantize(rows: Tensor, format: QuantizedFormat) -> QuantizedRows:
    """`rows` is in any float dtype, and `format` is one of those above."""
    if format == FP8:
        scales = rows.float().abs().amax(dim=1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        codes = (rows / torch.where(scales == 0, 1.0, scales)).to(torch.float8_e4m3fn)
        return QuantizedRows(format, codes.view(torch.uint8), (scales,))
    assert format in (INT8, INT4) and isinstance(format.zero, int)
    columns, size, highest = rows.shape[1], format.scales[0].columns, format.zero - 1
    groups = functional.pad(rows.float(), (0, -columns % size)).unflatten(1, (-1, size))
    scales = (groups.abs().amax(dim=2) / highest).half()
    divisors = torch.where(scales == 0, 1.0, scales.float())
    codes = (groups / divisors[..., None]).round_().clamp_(-highest, highest).add_(format.zero)
    return QuantizedRows(format, codes.to(torch.uint8).flatten(1)[:, :columns], (scales,))
