"""Each slot's live recurrent state, and its copies to and from the pool's pages."""

import torch
from torch import Tensor

from ullage.config.limits import Limits
from ullage.memory.arena import Buffers
from ullage.memory.grouping import Grouping
from ullage.messages.plan import STATE_LINE
from ullage.messages.steps import StateCopy, StepPlan


class StateTable:
    """A row for each slot, and a spare row for the padding of graphs. A row is as long as whole pages.

    Page ids have two staging buffers, so that one can be filled while the other's copy is still queued.
    """

    def __init__(self, limits: Limits, grouping: Grouping, buffers: Buffers) -> None:
        assert grouping.layout.recurrent
        page_count = grouping.layout.recurrent.pages_per_state
        shape = (limits.max_num_seqs + 1, page_count * grouping.page_bytes // 4)
        self.rows = buffers.section("sequences")(STATE_LINE, shape, torch.float32)
        # The copies move bits, and the widest type moves them fastest.
        self._as_pages = self.rows.view(torch.int64).unflatten(1, (grouping.strip_count, page_count, -1))
        ids_shape = (2 * limits.max_num_seqs, page_count)  # a step may restore and save every slot
        self._page_ids = buffers.section("activations")("step inputs", ids_shape, torch.int64)
        self._staging = [buffers.section("staging")("step inputs", ids_shape, torch.int64) for _ in range(2)]

    def restore(self, plan: StepPlan, pool: Tensor) -> None:
        """Before the step writes anything. This also sends the page ids for `save`."""
        if not (copies := plan.restores + plan.saves):
            return
        self._staging.reverse()
        staged = self._staging[0][: len(copies)]
        staged.numpy()[:] = [copy.pages for copy in copies]
        self._page_ids[: len(copies)].copy_(staged, non_blocking=True)
        for row, page_ids in self._operands(plan.restores, 0):
            torch.index_select(pool.view(torch.int64), 1, page_ids, out=row)

    def save(self, plan: StepPlan, pool: Tensor) -> None:
        """After the step's last layer."""
        for row, page_ids in self._operands(plan.saves, len(plan.restores)):
            pool.view(torch.int64).index_copy_(1, page_ids, row)

    def _operands(self, copies: list[StateCopy], first: int) -> list[tuple[Tensor, Tensor]]:
        return [(self._as_pages[copy.slot], self._page_ids[at]) for at, copy in enumerate(copies, first)]
