"""transformers' rope parameters, reduced to one divisor per frequency and a magnitude."""

import logging
import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ullage.config.layers import Rope

Theta = Annotated[float, Meta(gt=1, le=1e30)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
_Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]
_Weight = Annotated[float, Meta(ge=0, le=100)]

logger = logging.getLogger("ullage")


class RopeParameters(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`rope_parameters`, or the older `rope_scaling`. Every key is maths, so unknown ones are refused."""

    rope_type: str | None = None
    type: str | None = None
    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    original_max_position_embeddings: Annotated[int, Meta(ge=2, lt=2**31)] | None = None
    factor: _Factor | None = None
    attention_factor: _Factor | None = None
    attn_factor: _Factor | None = None  # vLLM's key, which transformers does not read
    low_freq_factor: _Factor | None = None
    high_freq_factor: _Factor | None = None
    beta_fast: _Factor | None = None
    beta_slow: _Factor | None = None
    mscale: _Weight | None = None
    mscale_all_dim: _Weight | None = None
    truncate: bool = True
    finetuned: bool = False  # a remark in the YaRN authors' checkpoints
    short_factor: tuple[_Factor, ...] = ()
    long_factor: tuple[_Factor, ...] = ()

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def needed(self, key: Literal["factor", "low_freq_factor", "high_freq_factor"]) -> float:
        if (value := getattr(self, key)) is None:
            raise ValueError(f"rope type {self.kind!r} needs {key}")
        return value


class Lengths(Struct, frozen=True, kw_only=True):
    configured: int  # max_position_embeddings
    pretrained: int  # before the context was extended
    wanted: int | None  # max_model_len


def scale_rope(plain: Rope, head_size: int, parameters: RopeParameters, lengths: Lengths) -> tuple[Rope, int]:
    """The scaled rope, and how many positions it is good for."""
    size = plain.size(head_size)
    if size == 0 or size % 2:
        raise ValueError(f"partial_rotary_factor {plain.fraction} does not rotate an even part of each head")
    if parameters.factor not in (None, 1) and not (parameters.rope_type or parameters.type):
        raise ValueError("the rope parameters have a factor but no rope_type")
    match parameters.kind:
        case "default" | "dynamic":  # dynamic scaling only starts past max_position_embeddings
            return plain, lengths.configured
        case "linear":
            return replace(plain, divisors=(parameters.needed("factor"),)), lengths.configured
        case "llama3":
            return _llama3(plain, size, parameters, lengths), lengths.configured
        case "yarn":
            return _yarn(plain, size, parameters, lengths)
        case "longrope":
            return _longrope(plain, size, parameters, lengths)
    raise ValueError(
        f"rope type {parameters.kind!r} is not supported; "
        "default, linear, dynamic, llama3, yarn and longrope are"
    )


def without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Rope parameters, less the keys that a family reads for itself."""
    return {key: value for key, value in values.items() if key not in keys}


def _blend(kept: float, factor: float) -> float:
    """The divisor of a frequency of which a share is kept, and the rest slowed by `factor`."""
    kept = min(max(kept, 0.0), 1.0)
    return 1 / (kept + (1 - kept) / factor)


def _llama3(plain: Rope, size: int, parameters: RopeParameters, lengths: Lengths) -> Rope:
    low, high = parameters.needed("low_freq_factor"), parameters.needed("high_freq_factor")
    if high <= low:
        raise ValueError("the rope's high_freq_factor must be more than its low_freq_factor")
    turns = (lengths.pretrained / (math.tau * plain.theta ** (index / size)) for index in range(0, size, 2))
    factor = parameters.needed("factor")
    return replace(plain, divisors=tuple(_blend((count - low) / (high - low), factor) for count in turns))


def _yarn(plain: Rope, size: int, parameters: RopeParameters, lengths: Lengths) -> tuple[Rope, int]:
    factor = parameters.factor or lengths.configured / lengths.pretrained

    def pair_that_turns(times: float) -> float:
        return size * math.log(lengths.pretrained / (times * math.tau)) / (2 * math.log(plain.theta))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns(parameters.beta_fast or 32), pair_that_turns(parameters.beta_slow or 1)
    if parameters.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    divisors = tuple(
        _blend(1 - (pair - first) / (last - first or 0.001), factor) for pair in range(size // 2)
    )
    magnitude = gain(1)
    if parameters.mscale and parameters.mscale_all_dim:
        magnitude = gain(parameters.mscale) / gain(parameters.mscale_all_dim)
    if parameters.attn_factor not in (None, 1) and not parameters.attention_factor:
        logger.info(
            "The rope's attn_factor is ignored, as transformers ignores it. To apply it, as vLLM does, add "
            '"attention_factor": %.6g beside it.',
            magnitude * (parameters.attn_factor or 1),
        )
    rope = replace(plain, divisors=divisors, magnitude=parameters.attention_factor or magnitude)
    # Qwen's recipe for a long context adds the scaling and leaves max_position_embeddings as it was.
    return rope, max(lengths.configured, int(lengths.pretrained * factor))


def _longrope(plain: Rope, size: int, parameters: RopeParameters, lengths: Lengths) -> tuple[Rope, int]:
    """transformers changes factors when a sequence grows long, which would make every cached key stale.

    So one set serves all requests, and `max_model_len` chooses it.
    """
    if {len(parameters.short_factor), len(parameters.long_factor)} != {size // 2}:
        raise ValueError(f"the rope's short_factor and long_factor must each have {size // 2} numbers")
    factor = max(parameters.factor or lengths.configured / lengths.pretrained, 1)
    magnitude = parameters.attention_factor or math.sqrt(1 + math.log(factor) / math.log(lengths.pretrained))
    if lengths.wanted is not None and lengths.wanted > lengths.pretrained:
        return replace(plain, divisors=parameters.long_factor, magnitude=magnitude), lengths.configured
    logger.info(
        "Using the model's short rope factors, which reach %d tokens. Set max_model_len above that, "
        "up to %d, to use the long ones for every request.",
        lengths.pretrained,
        lengths.configured,
    )
    return replace(plain, divisors=parameters.short_factor, magnitude=magnitude), lengths.pretrained
