"""An MLP and experts side by side, each between norms of its own. It is given the bare residual."""

from torch import Tensor

from ullage.config.layers import MlpAndExpertsSpec
from ullage.models.layers.context import BuildContext
from ullage.models.layers.experts import ExpertsLayer
from ullage.models.layers.mlp import MlpLayer
from ullage_kernels.operands import Norm


class MlpAndExpertsLayer:
    writes_term = False

    def __init__(self, spec: MlpAndExpertsSpec, context: BuildContext) -> None:
        self._kernels, self._ranks, hidden = context.kernels, context.ranks, context.hidden
        self._mlp, self._experts = MlpLayer(spec.mlp, context), ExpertsLayer(spec.experts, context)
        self._before_mlp = context.norm("pre_feedforward_layernorm", hidden)
        self._after_mlp = context.norm("post_feedforward_layernorm_1", hidden)
        self._before_experts = context.norm("pre_feedforward_layernorm_2", hidden)
        self._after_experts = context.norm("post_feedforward_layernorm_2", hidden)
        weight = context.vector("routers", "router.scale", hidden, times=hidden.size**-0.5)
        self._before_router = Norm(weight, None, context.spec.norm_epsilon)
        self._normed = context.activations("expert scratch.normed", hidden.size)
        self._mixed = context.activations("expert scratch.mixed", hidden.size)

    def forward(self, x: Tensor, out: Tensor) -> None:
        kernels, normed, mixed = self._kernels, self._normed[: x.shape[0]], self._mixed[: x.shape[0]]
        kernels.norm(x, self._before_mlp, normed)
        self._mlp.forward(normed, out)
        kernels.norm(x, self._before_router, normed)
        self._experts.route(normed)
        kernels.norm(x, self._before_experts, normed)
        self._experts.mix(normed, mixed)
        for branch, norm in ((out, self._after_mlp), (mixed, self._after_experts)):
            self._ranks.all_reduce(branch)
            kernels.norm(branch, norm, branch)
        kernels.add(out, mixed)
