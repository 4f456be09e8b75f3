"""What the decoder asks of a layer's parts, and which class runs each spec.

A part's constructor reserves its weights and scratch through the `BuildContext`. Its `forward` writes this
rank's term of an update to `out`, which is never `x`; the decoder sums the terms. It calls only the kernels
and the rank group, and never reads a tensor's values.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from ullage.config.layers import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MambaSpec,
    MlpAndExpertsSpec,
    MlpSpec,
)
from ullage.messages.state import LayerState, SharedState
from ullage.models.layers.attention import AttentionLayer
from ullage.models.layers.context import BuildContext
from ullage.models.layers.delta_net import DeltaNetLayer
from ullage.models.layers.experts import ExpertsLayer
from ullage.models.layers.latent_attention import LatentAttentionLayer
from ullage.models.layers.mamba import MambaLayer
from ullage.models.layers.mlp import MlpLayer
from ullage.models.layers.mlp_and_experts import MlpAndExpertsLayer
from ullage_kernels.operands import Batch


class Mixer(Protocol):
    @property
    def state(self) -> LayerState | SharedState:
        """What it keeps about a sequence."""

    def forward(self, x: Tensor, batch: Batch, cache: Any, out: Tensor) -> None:
        """`cache` is a `PagedCache` for a `KvState`, and a row for each slot for a `RecurrentState`."""


class FeedForward(Protocol):
    writes_term: bool  # False if every rank writes the whole update, which is then not summed

    def forward(self, x: Tensor, out: Tensor) -> None: ...


MIXERS: Mapping[type, Callable[[Any, BuildContext], Mixer]] = {
    AttentionSpec: AttentionLayer,
    LatentAttentionSpec: LatentAttentionLayer,
    DeltaNetSpec: DeltaNetLayer,
    MambaSpec: MambaLayer,
}
FEED_FORWARDS: Mapping[type, Callable[[Any, BuildContext], FeedForward]] = {
    MlpSpec: MlpLayer,
    ExpertsSpec: ExpertsLayer,
    MlpAndExpertsSpec: MlpAndExpertsLayer,
}
