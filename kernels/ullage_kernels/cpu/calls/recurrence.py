"""Recurrences."""

import torch
from torch import Tensor

from ullage_kernels.cpu.calls.launcher import Launcher, address
from ullage_kernels.cpu.convolution import MAX_SIZE, Layer, RecurrenceJob, convolve
from ullage_kernels.cpu.language.compiling import compiled
from ullage_kernels.cpu.recurrence import recur
from ullage_kernels.operands import Batch, Recurrence


class RecurrenceCalls(Launcher):
    def recur(
        self,
        channels: Tensor,
        logits: Tensor,
        recurrence: Recurrence,
        batch: Batch,
        states: Tensor,
        out: Tensor,
    ) -> None:
        assert channels.shape[0] <= self.bounds.max_tokens and states.shape[1] >= recurrence.state_size
        layer = Layer(
            recurrence.rule == "delta",
            recurrence.head_count,
            recurrence.key_head_count,
            recurrence.key_size,
            recurrence.value_size,
            recurrence.taps.shape[0],
            recurrence.taps.data_ptr(),
            address(recurrence.bias),
            recurrence.log_decay.data_ptr(),
            recurrence.step_bias.data_ptr(),
            address(recurrence.skip),
        )
        job = RecurrenceJob(
            layer,
            channels.data_ptr(),
            channels.stride(0),
            logits.data_ptr(),
            logits.stride(0),
            out.data_ptr(),
            channels.shape[0],
            batch.slots.data_ptr(),
            batch.positions.data_ptr(),
            batch.chunk_starts.data_ptr(),
            batch.chunk_starts.numel() - 1,
            states.data_ptr(),
            states.stride(0),
            self._addresses["recurrence scratch.convolved"],
            self._addresses["recurrence scratch.gates"],
            self._pool.address,
        )
        self._run(compiled(convolve), job)
        self._run(compiled(recur), job)

    def _reserve_for_recurrence(self, recurrence: Recurrence) -> None:
        assert max(recurrence.key_size, recurrence.value_size) <= MAX_SIZE and recurrence.taps.is_contiguous()
        token_count = self.bounds.max_tokens
        self._require("recurrence scratch.convolved", token_count * recurrence.channel_count, torch.float32)
        self._require("recurrence scratch.gates", token_count * recurrence.head_count * 2, torch.float32)
