"""Finds the quantised matrices that are held in floats because those held with them have other formats."""

from collections.abc import Iterator

from ullage.config.checkpoint import Checkpoint, DecoderSpec
from ullage.config.layers import ExpertsSpec, FeedForwardSpec, MlpAndExpertsSpec, MlpSpec
from ullage.config.quantization import StoredQuantization, with_expert


def mixed_format_warnings(checkpoint: Checkpoint) -> list[str]:
    """Experts that differ show only in the files' headers, and not in a config's rules."""
    if (stored := checkpoint.quantization) is None:
        return []
    gates = list(_gates_unlike_their_ups(checkpoint.decoder, stored))
    experts = {shared: name for name in stored.schemes if (shared := with_expert(name, "{}")) != name}
    found = {"a gate and its up projection": gates, "a layer's experts": list(experts.values())}
    return [
        f"The formats of {what} differ at {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}, so "
        "these are held in floats, which take more memory. Use a checkpoint that quantises them alike."
        for what, names in found.items()
        if names
    ]


def _gates_unlike_their_ups(spec: DecoderSpec, stored: StoredQuantization) -> Iterator[str]:
    for index, layer in enumerate(spec.layers):
        prefix = f"{spec.names.layers}.{index}."
        for names in _input_names(layer.feed_forward):
            schemes = {
                stored.scheme_of([root + prefix + each for root in spec.names.roots]) for each in names
            }
            if len(schemes) > 1:
                yield prefix + names[0].replace("{}", "0")


def _input_names(spec: FeedForwardSpec | None) -> Iterator[tuple[str, ...]]:
    if isinstance(spec, MlpSpec):
        yield tuple(f"{name}.weight" for name in spec.input_names)
    elif isinstance(spec, ExpertsSpec):
        yield from (names.gate_up for names in spec.names)
        yield from _input_names(spec.shared)
    elif isinstance(spec, MlpAndExpertsSpec):
        yield from _input_names(spec.mlp)
        yield from _input_names(spec.experts)
