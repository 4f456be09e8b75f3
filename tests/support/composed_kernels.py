"""Reference kernels whose experts go through their own products, and so round as a subclass's do."""

import torch

from ullage_kernels.reference.kernels import ReferenceKernels


class ComposedKernels(ReferenceKernels):
    def mix_experts(self, x, experts, ids, weights, out):
        outputs = x.new_empty(experts.count, *x.shape)
        for expert, output in enumerate(outputs):
            units = x.new_empty(len(x), experts.down.columns)
            self.activated_linear(x, experts.gate_up.of_expert(expert), experts.activation, units)
            self.linear(units, experts.down.of_expert(expert), output)
        out.copy_((outputs[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(dim=1))
