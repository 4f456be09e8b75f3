"""The formats to which weights can be quantised as they load, and how each chooses its codes.

No calibration data is used. Each group tries a few grids, fits a scale to each grid's codes by least squares,
and keeps the best fit. A row's result does not depend on the rows that come with it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

_BYTE_TIMES_ROW = (Factor(torch.int8, 32), Factor(torch.float32, 0))

INT8 = QuantizedFormat(codes="uint8", scales=(Factor(torch.float16, 32),), zero=128)
"""8.5 bits a weight. The CPU rounds activations in the same groups, and in groups of 64 they lose to Q8_0."""
INT4 = QuantizedFormat(codes="uint4", scales=_BYTE_TIMES_ROW, zero=8)
"""4.25 bits a weight. Groups of 64 lose to Q4_0, even with zero points. So do minimums, despite their smaller
squared error: the largest activations meet small weights, which need a code that is exactly 0."""
INT4_VOCABULARY = QuantizedFormat(codes="uint6", scales=_BYTE_TIMES_ROW, zero=32)
"""For the embedding and the head beside INT4 layers, since 4 bits there would cost the most accuracy."""
FP8 = QuantizedFormat(codes="e4m3", scales=(Factor(torch.float32, 0),))

# The grids to try: how many steps from zero a group's largest magnitude lies.
_PEAK_STEPS = {INT8: (128, 127, 126, 125, 124, 123), INT4: (7, 7.5, 8, 8.6), INT4_VOCABULARY: (30, 31, 32)}
# The search sees values as whole numbers up to this, so that its float32 sums are exact in any order.
_SEARCH_PEAK = 4096
_VALUES_AT_ONCE = 1 << 17  # so that the search's many passes stay in the processor's cache


def quantize(rows: Tensor, format: QuantizedFormat) -> QuantizedRows:
    """`rows` is in any float dtype, and `format` is one of those above.

    A value that is not finite, or is too large for the scales, leaves its group or its row not finite.
    """
    if format == FP8:
        scales = rows.float().abs().amax(dim=1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        codes = (rows / _nonzero(scales)).to(torch.float8_e4m3fn)
        return QuantizedRows(format, codes.view(torch.uint8), (scales,))
    parts = [_whole_codes(part, format) for part in rows.split(max(1, _VALUES_AT_ONCE // rows.shape[1]))]
    codes, *factors = map(torch.cat, zip(*parts, strict=True))
    return QuantizedRows(format, codes, tuple(factors))


def _whole_codes(rows: Tensor, format: QuantizedFormat) -> tuple[Tensor, ...]:
    """The codes, then the factors. The codes are chosen last, for the scales as they are held."""
    columns, size, zero = rows.shape[1], format.scales[0].columns, 2 ** (format.bits - 1)
    groups = functional.pad(rows.float(), (0, -columns % size)).unflatten(1, (-1, size))
    wanted = _best_scales(groups.flatten(0, 1), format).view(groups.shape[:2])
    factors: tuple[Tensor, ...]
    if format.scales == _BYTE_TIMES_ROW:
        unit = wanted.abs().amax(dim=1, keepdim=True) / 127
        # At least 1, or a huge weight would erase the other groups of its row.
        multiples = (wanted / unit).abs_().nan_to_num_(1).round_().clamp_(1, 127).copysign_(wanted)
        factors, scales = (multiples.to(torch.int8), unit), multiples * unit
    else:
        factors, scales = (wanted.half(),), wanted.half().float()
    steps = groups.div_(_nonzero(scales)[..., None]).nan_to_num_(0).clamp_(-zero, zero - 1).round_()
    return steps.add_(zero).to(torch.uint8).flatten(1)[:, :columns], *factors


def _best_scales(groups: Tensor, format: QuantizedFormat) -> Tensor:
    """One for each row of `groups`. Its sign puts the largest magnitude on the side that has a code more."""
    zero = 2 ** (format.bits - 1)
    # torch sums over the outer dimension several times faster.
    values = groups.T.clone(memory_format=torch.contiguous_format)
    unit = -torch.where((highest := values.amax(dim=0)) > -(lowest := values.amin(dim=0)), highest, lowest)
    unit /= _SEARCH_PEAK
    values.div_(_nonzero(unit)).round_()
    importance = _importance(values) if format == INT4 else None
    products, squares = [], []
    for peak_steps in _PEAK_STEPS[format]:
        codes = (values * (peak_steps / _SEARCH_PEAK)).clamp_(-zero, zero - 1).round_()
        weighted = codes if importance is None else codes * importance
        products.append((weighted * values).sum(dim=0))
        squares.append(codes.mul_(weighted).sum(dim=0))
    slopes = torch.stack(products) / _nonzero(torch.stack(squares))
    best = (slopes * torch.stack(products)).max(dim=0, keepdim=True).indices  # it leaves the least error
    return slopes.gather(0, best)[0] * unit


def _importance(values: Tensor) -> Tensor:
    """1 to 16. An error in a large weight costs more, and at 4 bits a plain fit would clip those."""
    magnitudes = values.abs()
    return magnitudes.add_(magnitudes.mean(dim=0)).mul_(8 / _SEARCH_PEAK).ceil_()


def _nonzero(divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, 1.0, divisors)
