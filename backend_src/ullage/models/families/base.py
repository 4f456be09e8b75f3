"""Each family's `config.json`, and the variation of the decoder that it describes.

A field has transformers' name and default, because a config file may leave out whatever is at its default.
Reading the file here spares every start the seconds and the memory of importing transformers' models.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ullage.config.checkpoint import DecoderSpec

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
LayerCount = Annotated[int, Meta(ge=1, le=1024)]
ActivationName = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]


class Family(Struct, frozen=True, kw_only=True):
    eos_token_id: int | tuple[int, ...] | None = None

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        """Raises a ValueError that names any key whose value is not implemented."""
        raise NotImplementedError

    def require(self, **implemented: object) -> None:
        for key, value in implemented.items():
            if getattr(self, key) != value:
                found, wanted = (msgspec.json.encode(v).decode() for v in (getattr(self, key), value))
                raise ValueError(f"{key} is {found}, but only {wanted} is supported")


def activation_of(name: ActivationName) -> Literal["silu", "gelu", "gelu_tanh", "relu"]:
    match name:
        case "silu" | "swish":
            return "silu"
        case "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh":
            return "gelu_tanh"
    return name


def checked_head_size(size: int) -> int:
    if size % 16 or not 0 < size <= 256:
        raise ValueError(
            f"the head size (head_dim, or hidden size / heads) is {size}, but the kernels take only "
            "multiples of 16 up to 256"
        )
    return size
