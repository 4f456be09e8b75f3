"""The CPU kernel set, put together from the groups of operations in `calls`."""

from ullage_kernels.cpu.calls.attention import AttentionCalls
from ullage_kernels.cpu.calls.experts import ExpertCalls
from ullage_kernels.cpu.calls.recurrence import RecurrenceCalls
from ullage_kernels.cpu.calls.rows import RowCalls
from ullage_kernels.cpu.calls.sampling import SamplingCalls
from ullage_kernels.operands import Experts, Recurrence, Router, ScratchOperand


class CpuKernels(RowCalls, AttentionCalls, ExpertCalls, RecurrenceCalls, SamplingCalls):
    """Each kernel is compiled, or read from the cache, at its first call. One thread may call at a time."""

    def reserve_scratch(self, operand: ScratchOperand) -> None:
        if isinstance(operand, Router):
            self._reserve_for_router(operand)
        elif isinstance(operand, Experts):
            self._reserve_for_experts(operand)
        elif isinstance(operand, Recurrence):
            self._reserve_for_recurrence(operand)
        else:
            self._reserve_for_attention(operand)
