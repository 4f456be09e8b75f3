"""The formats to which weights can be quantised as they load, and how each chooses its codes.

No calibration data is used, and a row's result does not depend on the rows that come with it.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

_BYTE_TIMES_ROW = (Factor(torch.int8, 32), Factor(torch.float32, 0))

INT8 = QuantizedFormat(codes="uint8", scales=(Factor(torch.float16, 32),), zero=128)
"""8.5 bits a weight. The CPU rounds activations in the same groups, and in groups of 64 they lose to Q8_0."""
INT8_VOCABULARY = QuantizedFormat(codes="uint8", scales=(Factor(torch.float16, 16),), zero=128)
"""For the embedding, the head and the last feed-forward beside INT8 layers, where errors cost the most."""
INT4 = QuantizedFormat(codes="uint4", scales=_BYTE_TIMES_ROW, zero=8)
"""4.25 bits a weight. Groups of 64 lose to Q4_0, even with zero points. So do minimums, despite their smaller
squared error: the largest activations meet small weights, which need a code that is exactly 0."""
INT4_VOCABULARY = QuantizedFormat(codes="uint6", scales=_BYTE_TIMES_ROW, zero=32)
"""For the same matrices beside INT4 layers."""
FP8 = QuantizedFormat(codes="e4m3", scales=(Factor(torch.float32, 0),))

# The grids to try: how many steps from zero a group's largest magnitude lies.
_PEAK_STEPS: dict[QuantizedFormat, tuple[float, ...]] = {
    INT8: tuple(range(119, 129)),
    INT8_VOCABULARY: tuple(range(119, 129)),
    INT4: (6.8, 7.1, 7.4, 7.7, 8, 8.3, 8.6, 8.9),
    INT4_VOCABULARY: (29, 29.7, 30.4, 31.1, 31.8, 32.5),
}


def quantize(rows: Tensor, format: QuantizedFormat) -> QuantizedRows:
    """`rows` is in any float dtype, and `format` is one of those above.

    A value that is not finite, or is too large for the scales, leaves its group or its row not finite.
    """
    if format == FP8:
        scales = rows.float().abs().amax(dim=1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        codes = (rows / torch.where(scales == 0, 1.0, scales)).to(torch.float8_e4m3fn)
        return QuantizedRows(format, codes.view(torch.uint8), (scales,))
    from ullage_kernels.scale_search import best_scales, nearest_codes  # only now, since it loads a compiler

    columns, size, zero = rows.shape[1], format.scales[0].columns, 2 ** (format.bits - 1)
    padded = functional.pad(rows, (0, -columns % size)) if columns % size else rows
    groups = padded.detach().float().contiguous().numpy().reshape(-1, size)
    # A plain fit at 4 bits would clip the largest weights, whose errors cost the most.
    wanted = best_scales(groups, zero, _PEAK_STEPS[format], favour_large=format == INT4)
    wanted = wanted.reshape(len(rows), padded.shape[1] // size)
    with np.errstate(all="ignore"):
        if format.scales == _BYTE_TIMES_ROW:
            unit = np.abs(wanted).max(axis=1, keepdims=True) / 127
            # At least 1, or a huge weight would erase the other groups of its row.
            multiples = np.copysign(np.fmax(np.rint(np.abs(wanted / unit)), 1).clip(max=127), wanted)
            factors, held = [multiples.astype(np.int8), unit], multiples * unit
        else:
            factors = [wanted.astype(np.float16)]
            held = factors[0].astype(np.float32)
    codes = torch.from_numpy(nearest_codes(groups, held.ravel(), zero)).view(padded.shape)
    return QuantizedRows(format, codes[:, :columns], tuple(map(torch.from_numpy, factors)))
