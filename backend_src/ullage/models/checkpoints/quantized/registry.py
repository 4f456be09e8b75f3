"""From a scheme to the code that reads it."""

from collections.abc import Callable, Mapping

from ullage.config.quantization import GGML_CODES, Scheme
from ullage.models.checkpoints.quantized.by_input import Awq, Gptq
from ullage.models.checkpoints.quantized.by_output import Bytes, Fp4, Words
from ullage.models.checkpoints.quantized.ggml_blocks import GgmlBlocks
from ullage.models.checkpoints.quantized.packing import Packing

_PACKINGS: Mapping[str, Callable[[Scheme], Packing]] = {
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "words": Words,
    "bytes": Bytes,
    "fp4": Fp4,
    **dict.fromkeys(GGML_CODES, GgmlBlocks),
}


def packing_of(scheme: Scheme) -> Packing:
    return _PACKINGS[scheme.packing](scheme)
