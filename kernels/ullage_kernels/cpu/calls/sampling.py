"""Sampling."""

import torch
from torch import Tensor

from ullage_kernels.cpu import sampler, scores
from ullage_kernels.cpu.calls.launcher import Launcher
from ullage_kernels.cpu.language.compiling import compiled
from ullage_kernels.interface import Bounds
from ullage_kernels.sampling_tables import SampleResults, SamplerTables
from ullage_kernels.scratch import Reserve


class SamplingCalls(Launcher):
    def __init__(self, bounds: Bounds, scratch: Reserve) -> None:
        super().__init__(bounds, scratch)
        if bounds.sampler_rows:
            padded_size = -(-bounds.vocab_size // scores.WIDTH) * scores.WIDTH
            self._require("sampler scratch.scores", bounds.thread_count * padded_size, torch.float32)
            self._require("sampler scratch.counts", bounds.thread_count * padded_size, torch.int32)

    def sample(self, logits: Tensor, rows: Tensor, tables: SamplerTables, out: SampleResults) -> None:
        assert rows.shape[0] <= self.bounds.sampler_rows
        job = sampler.SampleJob(
            logits.data_ptr(),
            logits.stride(0),
            self.bounds.vocab_size,
            rows.data_ptr(),
            rows.shape[0],
            tables.history.data_ptr(),
            tables.history.shape[1],
            tables.float_params.data_ptr(),
            tables.int_params.data_ptr(),
            tables.bias_ids.data_ptr(),
            tables.bias_values.data_ptr(),
            tables.bias_ids.shape[1],
            tables.masks.data_ptr(),
            tables.masks.shape[1],
            sampler.Results(
                out.outcomes.data_ptr(),
                out.logprobs.data_ptr(),
                out.top_ids.data_ptr(),
                out.top_logprobs.data_ptr(),
                out.top_ids.shape[1],
            ),
            self._addresses["sampler scratch.scores"],
            self._addresses["sampler scratch.counts"],
            self._pool.address,
        )
        self._run(compiled(sampler.sample), job)
