"""One command-line flag for each field of `Settings`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer

from ullage.config.settings import Settings

# By setting: what stands for its value in the help, and what it does. Switches have no value.
_HELP: dict[str, tuple[str | None, str]] = {
    "revision": ("REF", "Branch, tag or commit on the hub."),
    "served_model_name": ("NAME", "The model's id in the OpenAI API."),
    "load_format": ("FORMAT", "auto, safetensors, pt, or dummy for random weights."),
    "generation_config": ("SOURCE", "auto, or vllm to take no sampling defaults from the model."),
    "device": ("DEVICE", "auto, cpu or cuda."),
    "dtype": ("TYPE", "auto, float32, float16 or bfloat16."),
    "kv_cache_dtype": ("TYPE", "The type of cached keys and values."),
    "quantization": ("TYPE", "int8 quantises the weights as they load."),
    "tensor_parallel_size": ("N", "Ranks to split the model over."),
    "cpu_threads": ("N", "Threads for each rank's CPU kernels."),
    "enforce_eager": (None, "Capture no CUDA graphs, and record no CPU steps."),
    "memory_limit": ("SIZE", "The most memory to use, such as 3GiB: of the process tree, or of each GPU."),
    "gpu_memory_utilization": ("FRACTION", "The share of each GPU's memory to use."),
    "block_size": ("TOKENS", "Tokens in a KV block."),
    "num_gpu_blocks_override": ("N", "Use no more KV blocks than this, on any device."),
    "enable_prefix_caching": (None, "Reuse the KV blocks of prompts that begin alike."),
    "max_model_len": ("TOKENS", "The longest prompt plus reply."),
    "max_num_seqs": ("N", "Sequences that run at once."),
    "max_num_batched_tokens": ("TOKENS", "Tokens in one step."),
    "max_logprobs": ("N", "The most alternatives that a request may ask for."),
    "limit_mm_per_prompt": ("JSON", 'Images in one request, such as {"image": 4}.'),
    "speculative_config": ("JSON", 'Prompt lookup, such as {"method": "ngram"}.'),
    "max_queued_requests": ("N", "Requests that may wait; more are refused."),
    "max_queued_bytes": ("SIZE", "Memory that open requests may hold."),
    "request_timeout_seconds": ("SECONDS", "Fail a request that takes longer."),
    "step_timeout_seconds": ("SECONDS", "Replace the engine if a step takes longer."),
}


def with_setting_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets the flags that were given as `overrides`, still as text, for `parse_settings`.

    `model` has no flag: each command takes it in its own way.
    """
    signature = inspect.signature(command, eval_str=True)
    flags = [
        _flag(field.name, field.type) for field in msgspec.structs.fields(Settings) if field.name != "model"
    ]
    parameters = [
        parameter for name, parameter in signature.parameters.items() if name != "overrides"
    ] + flags

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {flag.name: arguments.pop(flag.name) for flag in flags}
        command(**arguments, overrides={name: value for name, value in given.items() if value is not None})

    with_flags.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _flag(name: str, setting_type: object) -> inspect.Parameter:
    metavar, help_text = _HELP.get(name, ("VALUE", ""))
    option = typer.Option(help=help_text, metavar=metavar, show_default=False)
    annotation = Annotated[bool | None, option] if setting_type is bool else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
