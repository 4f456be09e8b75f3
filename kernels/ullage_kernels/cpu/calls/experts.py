"""Routing, and mixtures of experts."""

import torch
from torch import Tensor

from ullage_kernels.cpu import routing
from ullage_kernels.cpu.calls.launcher import address
from ullage_kernels.cpu.calls.matrices import MatrixCalls
from ullage_kernels.cpu.experts import MixtureJob, combine, dispatch
from ullage_kernels.cpu.functions import ACTIVATION_CODES, NO_ACTIVATION
from ullage_kernels.cpu.language.compiling import compiled
from ullage_kernels.operands import Experts, Router


class ExpertCalls(MatrixCalls):
    def route(self, x: Tensor, router: Router, ids: Tensor, weights: Tensor) -> None:
        assert x.shape[0] <= self.bounds.max_tokens
        logits = self._addresses["expert scratch.logits"]
        self._multiply_matrix(x, router.matrix, NO_ACTIVATION, logits, router.matrix.rows)
        job = routing.RoutingJob(
            logits,
            x.shape[0],
            router.matrix.rows,
            router.top_k,
            router.scoring == "softmax",
            router.renormalize,
            address(router.selection_bias),
            router.scale,
            address(router.expert_scales),
            router.group_count,
            router.top_group_count,
            ids.data_ptr(),
            weights.data_ptr(),
            self._pool.address,
        )
        self._run(compiled(routing.choose_experts), job)

    def mix_experts(self, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        token_count, width = x.shape
        assert token_count <= self.bounds.max_tokens and ids.shape == (token_count, experts.top_k)
        job = MixtureJob(
            x.data_ptr(),
            out.data_ptr(),
            token_count,
            width,
            ids.data_ptr(),
            weights.data_ptr(),
            experts.top_k,
            experts.count,
            self._addresses["expert scratch.starts"],
            self._addresses["expert scratch.assigned rows"],
            self._addresses["expert scratch.rows"],
            self._pool.address,
        )
        units, row_count = self._addresses["expert scratch.units"], token_count * experts.top_k
        activation = ACTIVATION_CODES[experts.activation]
        self._run(compiled(dispatch), job)
        self._multiply_stack(job.rows, row_count, experts.gate_up, units, activation, job.expert_starts)
        self._multiply_stack(units, row_count, experts.down, job.rows, NO_ACTIVATION, job.expert_starts)
        self._run(compiled(combine), job)

    def _reserve_for_router(self, router: Router) -> None:
        assert router.top_k <= router.matrix.rows <= routing.MAX_EXPERTS
        self._require("expert scratch.logits", self.bounds.max_tokens * router.matrix.rows, torch.float32)

    def _reserve_for_experts(self, experts: Experts) -> None:
        assert experts.count == len(experts.gate_up.values) == len(experts.down.values)
        row_count = self.bounds.max_tokens * experts.top_k
        width, units = experts.down.rows, experts.down.columns
        self._require("expert scratch.starts", experts.count + 1, torch.int32)
        self._require("expert scratch.assigned rows", row_count, torch.int32)
        self._require("expert scratch.rows", row_count * width, torch.float32)
        self._require("expert scratch.units", row_count * units, torch.float32)
        for stack in experts.gate_up, experts.down:
            self._reserve_for_product(stack, row_count)
