"""From a scheme to the code that reads it."""

from ullage.config.quantization import Scheme
from ullage.models.checkpoints.quantized.packing import Packing


def packing_of(scheme: Scheme) -> Packing:
    raise NotImplementedError(scheme.packing)
