"""Kinds of value that every family's `vision_config` has."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from ullage.config.layers import Activation

Count = Annotated[int, Meta(gt=0)]
Square = Count | list[Count]  # not a pair: msgspec 0.23 crashes on a union with a constrained tuple

_ACTIVATIONS: Mapping[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


def side_of(key: str, size: int | list[int]) -> int:
    sides = {size} if isinstance(size, int) else set(size)
    if len(sides) != 1:
        raise ValueError(f"vision_config.{key} is {size}, but only squares are supported")
    return sides.pop()


def activation_of(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"{key} is {name!r}, but only {', '.join(_ACTIVATIONS)} are supported")
    return _ACTIVATIONS[name]
