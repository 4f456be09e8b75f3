"""DeepSeek-V3's way with experts, which other families share: sigmoid scores, a bias, and groups."""

from msgspec.structs import replace

from ullage.config.checkpoint import DecoderSpec
from ullage.config.layers import ExpertsSpec, FeedForwardSpec
from ullage.models.families.base import Count, ExpertCount, ExpertsPerToken, Natural, Positive
from ullage.models.families.llama import Llama


class GroupedExperts(Llama, frozen=True, kw_only=True):
    first_k_dense_replace: Natural = 1
    n_routed_experts: ExpertCount = 128
    n_shared_experts: Natural | None = 1
    num_experts_per_tok: ExpertsPerToken = 8
    moe_intermediate_size: Count = 1408
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    num_mtp_layers: Natural = 1

    def spec(self, max_model_len: int | None) -> DecoderSpec:
        spec = super().spec(max_model_len)
        # The layers that predict further tokens are stored after the last, and change no answer.
        unused = [f"*layers.{self.num_hidden_layers + index}.*" for index in range(self.num_mtp_layers)]
        if not self.n_shared_experts:
            unused.append("*.shared_experts.*")  # transformers saves them with no units
        return replace(spec, names=replace(spec.names, unused=(*spec.names.unused, *unused)))

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if index < self.first_k_dense_replace:
            return self.mlp()
        shared_size = (self.n_shared_experts or 0) * self.moe_intermediate_size
        shared = self.mlp("mlp.shared_experts", shared_size) if shared_size else None
        return replace(self.routed_experts(), shared=shared)

    def routed_experts(self) -> ExpertsSpec:
        self._check_groups()
        return replace(
            self.experts(self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size),
            scoring="sigmoid",
            selection_bias=True,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            group_count=self.n_group,
            top_group_count=self.topk_group,
        )

    def _check_groups(self) -> None:
        group_size, left_over = divmod(self.n_routed_experts, self.n_group)
        if left_over or group_size < 2:
            raise ValueError(
                f"n_group is {self.n_group}, which does not divide n_routed_experts "
                f"({self.n_routed_experts}) into equal groups of two or more"
            )
        if self.topk_group > self.n_group or self.topk_group * group_size < self.num_experts_per_tok:
            raise ValueError(
                f"topk_group is {self.topk_group}, but it must be at most n_group ({self.n_group}) and leave "
                f"num_experts_per_tok ({self.num_experts_per_tok}) experts to choose from"
            )
