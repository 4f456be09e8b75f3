"""The trial of the sampler."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ullage_kernels.sampling_tables import Mode, Outcome, SampleResults, SamplerTables, Status
from ullage_kernels.self_check_trials.trial import Trial

# The mode, then `FloatParam` (temperature, top-p, min-p, three penalties), top-k and the count of biases.
SAMPLER_CASES = (
    (Mode.SAMPLE, (0.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.5, 0.3, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (4.0, 0.9, 0.0, 0.0, 0.0, 1.0), 20, 0),
    (Mode.SAMPLE_MASKED, (1.5, 1.0, 0.2, 0.0, 0.0, 1.0), 0, 4),
    (Mode.SAMPLE, (0.0, 1.0, 0.0, 0.5, 0.5, 1.5), 0, 0),
    (Mode.SCORE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),
    (Mode.SAMPLE, (1.0, 1.0, 0.0, 0.0, 0.0, 1.0), 0, 0),  # this row is given a NaN
)


def sample(trial: Trial) -> Iterator[Tensor]:
    count, vocab_size = len(SAMPLER_CASES), trial.bounds.vocab_size
    top_count = min(trial.bounds.max_top_count, 3, vocab_size)
    logits = (3 * trial.random(count, vocab_size)).to(trial.input_dtype).float()
    favourites = logits.topk(min(4, vocab_size)).indices.int().repeat(1, 4)
    logits[-1, -1] = torch.nan
    history = torch.zeros(count, trial.bounds.max_context + 1, dtype=torch.int32)
    history[:, : favourites.shape[1]] = favourites
    words = partial(torch.randint, -(2**31), 2**31, generator=trial.generator, dtype=torch.int32)
    int_params = words((count, 4))
    int_params[:, :2] = torch.tensor([(top_k, 2) for _, _, top_k, _ in SAMPLER_CASES])
    float_params = torch.tensor([settings for _, settings, _, _ in SAMPLER_CASES])
    biases = 3 * trial.random(*favourites.shape)
    parts = (history, float_params, int_params, favourites, biases, words((count, -(-vocab_size // 32))))
    tables = SamplerTables(*(part.to(trial.device) for part in parts))
    rows = [(slot, 6, mode, biased, top_count) for slot, (mode, _, _, biased) in enumerate(SAMPLER_CASES)]
    top_shape = (count, max(1, trial.bounds.max_top_count))
    out = SampleResults(
        trial.reserve("outcomes", (count, len(Outcome)), torch.int32),
        trial.reserve("logprobs", (count,), torch.float32),
        trial.reserve("top_ids", top_shape, torch.int32),
        trial.reserve("top_logprobs", top_shape, torch.float32),
    )
    logits = logits.to(trial.device, trial.kernels.activation_dtype)
    trial.kernels.sample(logits, torch.tensor(rows, dtype=torch.int32, device=trial.device), tables, out)
    yield from (part[:-1] for part in (out.outcomes, out.logprobs, out.top_ids, out.top_logprobs))
    yield out.outcomes[-1, Outcome.STATUS] == Status.NOT_FINITE
    yield tables.history
