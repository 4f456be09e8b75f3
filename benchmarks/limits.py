"""A workload's figure if Ullage ran at the machine's memory bandwidth, or at its arithmetic rate."""

from collections.abc import Mapping
from typing import Any

from benchmarks.cpu_ceilings import Ceilings
from benchmarks.operation_counts import active_weight_bytes, decode_flops, kv_bytes, prefill_flops
from benchmarks.results import Limits
from benchmarks.widths import Width
from benchmarks.workloads import Workload
from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.quantizing import INT4, INT4_VOCABULARY, INT8, INT8_VOCABULARY

# The layers' format, and the head's.
_FORMATS = {"int8": (INT8, INT8_VOCABULARY), "int4": (INT4, INT4_VOCABULARY)}
_COUNTED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "mixtral", "granitemoe")


def limits(config: Mapping[str, Any], width: Width, workload: Workload, ceilings: Ceilings) -> Limits | None:
    """The weights count once for a step of all the streams, and once for all their prompts.

    Quantised weights are held to the int8 rate for everything, though attention is in floats.
    """
    if config["model_type"] not in _COUNTED_FAMILIES:
        return None
    formats = _FORMATS[width.quantization] if width.quantization else ()
    bits = [_bits_per_weight(format, config["hidden_size"]) for format in formats]
    shape = workload.shape
    weight_bytes = active_weight_bytes(config, *bits) / shape.concurrency
    steps, context = shape.output_tokens - 1, shape.input_tokens + shape.output_tokens // 2
    step_bytes, step_flops = weight_bytes + kv_bytes(config, context), decode_flops(config, context)
    prompt_flops = prefill_flops(config, shape.input_tokens)
    tokens, byte_count, flops = {
        "decode": (1, step_bytes, step_flops),
        "prefill": (shape.input_tokens, weight_bytes, prompt_flops),
        "output": (shape.output_tokens, weight_bytes + steps * step_bytes, prompt_flops + steps * step_flops),
    }[workload.figure]
    rate = ceilings.int8_operations_per_second if formats else ceilings.flops_per_second
    return Limits(tokens * ceilings.bytes_per_second / byte_count, tokens * rate / flops)


def _bits_per_weight(format: QuantizedFormat, columns: int) -> float:
    factor_bytes = sum(each.dtype.itemsize * format.group_count(each, columns) for each in format.factors)
    return format.bits + 8 * factor_bytes / columns
