"""What an operator may set, in `model.json` or as flags. `None` leaves the choice to the engine."""

from typing import Literal

from msgspec import Struct


class Speculation(Struct, frozen=True, kw_only=True):
    """Drafts looked up in the sequence's own earlier tokens."""

    method: Literal["ngram"] = "ngram"
    num_speculative_tokens: int = 4
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 5


class MediaLimits(Struct, frozen=True, kw_only=True):
    image: int = 8


class Settings(Struct, frozen=True, kw_only=True):
    model: str
    revision: str | None = None
    served_model_name: str | None = None
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = "auto"
    generation_config: Literal["auto", "vllm"] = "auto"

    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    kv_cache_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    quantization: Literal["int8"] | None = None
    tensor_parallel_size: int = 1
    cpu_threads: int | None = None
    enforce_eager: bool = False

    memory_limit: int | None = None  # bytes
    gpu_memory_utilization: float = 0.9
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    limit_mm_per_prompt: MediaLimits = MediaLimits()
    speculative_config: Speculation | None = None

    max_queued_requests: int = 1024
    max_queued_bytes: int | None = None
    request_timeout_seconds: float | None = None
    step_timeout_seconds: float | None = None
