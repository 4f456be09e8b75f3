"""From a scheme to the code that reads it."""

from collections.abc import Callable, Mapping

from ullage.config.quantization import Scheme
from ullage.models.checkpoints.gguf.packing import GgufPacking
from ullage.models.checkpoints.quantized.column_major import Awq, Gptq
from ullage.models.checkpoints.quantized.packing import Packing
from ullage.models.checkpoints.quantized.row_major import Bytes, Fp4, Words

_PACKINGS: Mapping[str, Callable[[Scheme], Packing]] = {
    "awq": Awq,
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "words": Words,
    "bytes": Bytes,
    "fp4": Fp4,
    "gguf": GgufPacking,
}


def packing_of(scheme: Scheme) -> Packing:
    return _PACKINGS[scheme.packing](scheme)
