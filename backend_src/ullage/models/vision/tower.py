"""The image encoder's weights, as reserved buffers. `load_vision_weights` fills them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ullage.config.vision import MergerSpec, VisionSpec
from ullage_kernels.interface import Kernels
from ullage_kernels.operands import Attention, Matrix, Norm
from ullage_kernels.scratch import Reserve

PLAN_LINE = "image encoder"
# quick_gelu(x) is silu(s * x) / s. The MLP's norm and bias are multiplied by s as they load.
QUICK_GELU_SCALE = 1.702
# Heads of 72 and MLPs of 3,420 are padded with zero weights, to sizes that suit the kernels.
_WIDTH_MULTIPLE = 16


@dataclass(frozen=True, kw_only=True, slots=True)
class VisionLayer:
    attention_norm: Norm
    qkv: Matrix
    query_key_norms: tuple[Norm, ...]
    attention_output: Matrix
    mlp_norm: Norm
    mlp_input: Matrix
    mlp_output: Matrix
    scales: tuple[Tensor, ...]  # of what attention and the MLP add to the residual


@dataclass(frozen=True, kw_only=True, slots=True)
class Merger:
    patch_norm: Norm | None
    merged_norm: Norm | None
    matrices: tuple[Matrix, ...]


class Tower:
    def __init__(
        self, spec: VisionSpec, kernels: Kernels, tile_tokens: int, output_size: int, weights: Reserve
    ) -> None:
        self.spec, self.kernels, self.output_size = spec, kernels, output_size
        self._weights = weights
        hidden, dtype, rotates = spec.hidden_size, kernels.activation_dtype, bool(spec.rope_theta)
        longest_side = tile_tokens * spec.merge_size
        self.attention = Attention(
            head_count=spec.head_count,
            kv_head_count=spec.head_count,
            head_size=_padded(spec.head_size),
            scale=spec.head_size**-0.5,
            rotary=weights(PLAN_LINE, (longest_side, spec.head_size), torch.float32) if rotates else None,
            rotary_axes=weights(PLAN_LINE, (spec.head_size // 2,), torch.int32) if rotates else None,
            causal=False,
        )
        kernels.reserve_scratch(self.attention)
        self.operands: list[Matrix | Attention] = [self.attention]  # for the self-check
        self.heads_width, self.mlp_width = spec.head_count * self.attention.head_size, _padded(spec.mlp_size)

        self.pixel_scales = weights(PLAN_LINE, (3, 1, 1), torch.float32)
        self.pixel_shifts = weights(PLAN_LINE, (3, 1, 1), torch.float32)
        patch_values = 3 * spec.frame_count * spec.patch_size**2
        self.patch_embedding = self._matrix(hidden, patch_values, bias=spec.patch_bias)
        self.class_embedding = weights(PLAN_LINE, (int(spec.class_token), hidden), dtype)
        self.positions = weights(PLAN_LINE, (spec.position_side**2 + spec.class_token, hidden), dtype)
        self.layers = [self._layer() for _ in range(spec.layer_count)]
        self.merger = self._merger(spec.merger)
        deep = MergerSpec(merged_norm_epsilon=spec.norm_epsilon, inner_size="merged")
        self.deepstack_mergers = {layer: self._merger(deep) for layer in spec.deepstack_layers}

    def _layer(self) -> VisionLayer:
        spec, hidden = self.spec, self.spec.hidden_size
        epsilons = () if spec.query_key_epsilon is None else (spec.query_key_epsilon,) * 2
        return VisionLayer(
            attention_norm=self._norm(hidden, spec.norm_epsilon, rms=spec.rms_norms),
            qkv=self._matrix(3 * self.heads_width, hidden, bias=spec.qkv_bias),
            query_key_norms=tuple(self._norm(hidden, epsilon, rms=True) for epsilon in epsilons),
            attention_output=self._matrix(hidden, self.heads_width),
            mlp_norm=self._norm(hidden, spec.norm_epsilon, rms=spec.rms_norms),
            mlp_input=self._matrix((1 + spec.gated_mlp) * self.mlp_width, hidden, gated=spec.gated_mlp),
            mlp_output=self._matrix(hidden, self.mlp_width),
            scales=tuple(
                self._weights(PLAN_LINE, (hidden,), self.kernels.activation_dtype)
                for _ in range(2 * spec.layer_scales)
            ),
        )

    def _merger(self, merger: MergerSpec) -> Merger:
        spec, merged_size = self.spec, self.spec.hidden_size * self.spec.patches_per_token
        patch_norm = merged_norm = None
        if merger.patch_norm:
            patch_norm = self._norm(spec.hidden_size, spec.norm_epsilon, rms=merger.patch_norm == "rms")
        if merger.merged_norm_epsilon is not None:
            merged_norm = self._norm(merged_size, merger.merged_norm_epsilon)
        matrices: tuple[Matrix, ...]
        if merger.inner_size is None:
            matrices = (self._matrix(self.output_size, merged_size, bias=False),)
        else:
            inner_size = merged_size if merger.inner_size == "merged" else self.output_size
            matrices = (self._matrix(inner_size, merged_size), self._matrix(self.output_size, inner_size))
        return Merger(patch_norm=patch_norm, merged_norm=merged_norm, matrices=matrices)

    def _matrix(self, rows: int, columns: int, *, bias: bool = True, gated: bool = False) -> Matrix:
        floats = self.kernels.bounds.weight_dtype  # only the decoder is quantised
        matrix = self.kernels.matrix(
            self._weights, PLAN_LINE, (rows, columns), floats, bias=bias, gated=gated
        )
        self.operands.append(matrix)
        return matrix

    def _norm(self, size: int, epsilon: float, *, rms: bool = False) -> Norm:
        weight = self._weights(PLAN_LINE, (size,), torch.float32)
        return Norm(weight, None if rms else self._weights(PLAN_LINE, (size,), torch.float32), epsilon)


def _padded(width: int) -> int:
    return -(-width // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
