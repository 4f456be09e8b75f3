"""The text model of Qwen2-VL and Qwen2.5-VL: Qwen2 with three rotary positions."""

from typing import Any, ClassVar

from ullage.models.families.base import Count, LayerCount, Positive, TokenIds
from ullage.models.families.mrope import axes_in_runs, plain_rope_values
from ullage.models.families.qwen2 import Qwen2
from ullage.models.families.rope_scaling import Theta


class Qwen2Vl(Qwen2, frozen=True, kw_only=True):
    architectures: ClassVar[tuple[str, ...]] = (
        "Qwen2VLTextModel",
        "Qwen2_5_VLTextModel",
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
    )

    vocab_size: Count = 152_064
    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: LayerCount = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    eos_token_id: TokenIds = 151_645
    rope_theta: Theta = 1_000_000.0
    max_window_layers: int = 80

    def rope_values(self) -> dict[str, Any]:
        return plain_rope_values(super().rope_values())

    def rotary_axes(self) -> tuple[int, ...]:
        return axes_in_runs(super().rope_values(), (16, 24, 24), self.head_size() // 2)
