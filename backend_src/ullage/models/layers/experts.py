"""A mixture of experts. Ranks split the units of every expert, so their work is even whatever the routing.

Routing depends on the data, but a step always has `tokens * top_k` assignments, and that is what is reserved.
"""

import torch
from torch import Tensor

from ullage.config.layers import ExpertsSpec
from ullage.models.layers.context import BuildContext
from ullage.models.layers.expert_weights import ExpertWeights
from ullage.models.layers.mlp import MlpLayer
from ullage.models.layers.shards import unsharded
from ullage_kernels.operands import Matrix, Router


class ExpertsLayer:
    writes_term = True

    def __init__(self, spec: ExpertsSpec, context: BuildContext) -> None:
        self._kernels = context.kernels
        hidden = context.spec.hidden_size
        width = spec.latent_size or hidden

        # Every rank routes for itself. They agree, because their inputs and routers have the same bits.
        self._router = Router(
            matrix=context.matrix("routers", (spec.count, hidden), context.formats.floats, bias=spec.bias),
            top_k=spec.top_k,
            scoring=spec.scoring,
            renormalize=spec.renormalize,
            selection_bias=context.weights("routers", (spec.count,), torch.float32)
            if spec.selection_bias
            else None,
            scale=spec.scale,
            expert_scales=context.vector("routers", spec.expert_scales_name, unsharded(spec.count))
            if spec.expert_scales_name
            else None,
            group_count=spec.group_count,
            top_group_count=spec.top_group_count,
        )
        weights = ExpertWeights(spec, context, self._router)
        self._experts = weights.experts
        context.weight_sources.append(weights.slices)
        context.reserve_scratch(self._router)
        context.reserve_scratch(self._experts)
        self._ids = context.activations("expert scratch.routed ids", spec.top_k, torch.int32)
        self._weights = context.activations("expert scratch.routed weights", spec.top_k, torch.float32)

        self._to_latent: Matrix | None = None
        if spec.latent_size:
            # Every rank holds both. The way back is linear, so it can be taken before the ranks' sum.
            self._to_latent = context.replicated("experts", spec.latent_names[0], width)
            self._from_latent = context.row_parallel("experts", spec.latent_names[1], unsharded(width))
            self._latents = context.activations("expert scratch.latents", width)
            self._mixed = context.activations("expert scratch.mixed latents", width)
        self._shared: MlpLayer | None = None
        self._shared_gate: Matrix | None = None
        if spec.shared:
            self._shared = MlpLayer(spec.shared, context)
            self._shared_output = context.activations("expert scratch.shared output", hidden)
        if spec.shared_gate_name:
            rows = [(spec.shared_gate_name, unsharded(1))]
            self._shared_gate = context.column_parallel("routers", [rows], floats=True)
            self._shared_logits = context.activations("expert scratch.shared gate", 1)

    def forward(self, x: Tensor, out: Tensor) -> None:
        kernels, token_count = self._kernels, x.shape[0]
        self.route(x)
        if self._to_latent:
            latents, mixed = self._latents[:token_count], self._mixed[:token_count]
            kernels.linear(x, self._to_latent, latents)
            self.mix(latents, mixed)
            kernels.linear(mixed, self._from_latent, out)
        else:
            self.mix(x, out)
        if self._shared:
            shared_output, gate = self._shared_output[:token_count], None
            self._shared.forward(x, shared_output)
            if self._shared_gate:
                gate = self._shared_logits[:token_count]
                kernels.linear(x, self._shared_gate, gate)
            kernels.add(out, shared_output, gate)

    def route(self, x: Tensor) -> None:
        """Choose the experts for the next `mix`."""
        tokens = slice(x.shape[0])
        self._kernels.route(x, self._router, self._ids[tokens], self._weights[tokens])

    def mix(self, x: Tensor, out: Tensor) -> None:
        tokens = slice(x.shape[0])
        self._kernels.mix_experts(x, self._experts, self._ids[tokens], self._weights[tokens], out)
