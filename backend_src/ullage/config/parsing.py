"""`Settings` from a `model.json` or from flags, with every problem reported at once."""

import difflib
import logging
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ullage.config import vllm_settings
from ullage.config.json_file import parse_json_object, read_json_object
from ullage.config.settings import MediaLimits, Settings, Speculation
from ullage.config.spellings import Reader, choice, count, flag, fraction, seconds, size_bytes, text

MAX_FILE_BYTES = 2**20

logger = logging.getLogger("ullage")


class SettingsError(ValueError):
    """The message names the source, the key and the remedy of each problem."""


def read_settings(path: Path, flags: Mapping[str, object] | None = None) -> Settings:
    source = f"{path} with the command line's flags" if flags else str(path)
    return parse_settings({**read_values(path), **(flags or {})}, source)


def read_values(path: Path) -> dict[str, object]:
    """A `model.json` with its keys normalised and `model` made absolute if it is a folder near the file."""
    try:
        written = read_json_object(path, max_bytes=MAX_FILE_BYTES)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    values = _with_plain_keys(written, str(path))
    if isinstance(model := values.get("model"), str) and (folder := _folder_near(path, model.strip())):
        if values.get("tokenizer") == model:
            values["tokenizer"] = folder
        if _is_unset(values.get("served_model_name")):
            values["served_model_name"] = model.strip()
        values["model"] = folder
    return values


def parse_settings(values: Mapping[str, object], source: str) -> Settings:
    """`source` says in messages where the values came from."""
    given = {key: value for key, value in _with_plain_keys(values, source).items() if not _is_unset(value)}
    fields: dict[str, Any] = {"model": ""}  # so that contradictions are found even without one
    problems, ignored = [], []
    for key, value in given.items():
        if key in _READERS:
            try:
                fields[key] = _read(key, value)
            except ValueError as error:
                problems.append(f"{key} is {_shown(value)}: {error}.")
        elif key in vllm_settings.UNSUPPORTED and not vllm_settings.does_nothing(key, given):
            remedy = vllm_settings.UNSUPPORTED[key][1]
            problems.append(f"{key} is a vLLM setting that is not supported. Remove it: {remedy}.")
        elif key in vllm_settings.UNSUPPORTED or key in vllm_settings.IGNORED:
            ignored.append(key)
        else:
            problems.append(
                f"{_unknown(key, [*_READERS, *vllm_settings.IGNORED, *vllm_settings.UNSUPPORTED])}."
            )
    if "model" not in given:
        problems.append('model is missing. Give a hub name or a folder, such as "Qwen/Qwen3-0.6B".')
    settings = Settings(**fields)
    problems += _contradictions(settings)
    if len(problems) > 1:
        raise SettingsError("\n- ".join([f"{source} has {len(problems)} problems:", *problems]))
    if problems:
        raise SettingsError(f"{source}: {problems[0]}")
    if ignored:
        logger.info("%s: ignored these vLLM settings, which do nothing here: %s", source, ", ".join(ignored))
    return settings


def _folder_near(path: Path, model: str) -> str | None:
    version_folder = path.absolute().parent
    if not model or Path(model).is_absolute():
        return None
    try:
        found = [base / model for base in (version_folder, version_folder.parent) if (base / model).exists()]
        found.sort(key=lambda folder: not (folder / "config.json").exists())
    except OSError:  # too long to be a path, or out of bounds for this user
        return None
    return str(found[0].resolve()) if found else None


def _with_plain_keys(values: Mapping[str, object], source: str) -> dict[str, object]:
    """Keys in lower case with underscores, from flags' dashes, camelCase or capitals."""
    plain: dict[str, object] = {}
    for written, value in values.items():
        key = re.sub(r"[-\s_]+|(?<=[a-z])(?=[A-Z])", "_", written).strip("_").lower()
        if key in plain and plain[key] != value:
            raise SettingsError(f"{source}: {_shown(key)} is given twice, with different values. Keep one.")
        plain[key] = value
    return plain


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "null", "none"))


def _read(key: str, value: object) -> object:
    if key in _ENGINE_CHOOSES and str(value).strip().lower() == "auto":
        return None
    return _READERS[key](value)


def _shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # repr itself refuses the longest
        return "a huge number"
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(value)


def _unknown(key: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(key[:100], list(known), n=1, cutoff=0.7)
    remedy = f"The nearest is {nearest[0]}" if nearest else "Remove it"
    return f"{_shown(key)} is not a setting. {remedy}"


def _contradictions(settings: Settings) -> Iterator[str]:
    step_tokens, blocks = settings.max_num_batched_tokens, settings.num_gpu_blocks_override
    if step_tokens and settings.max_num_seqs and settings.max_num_seqs > step_tokens:
        yield (
            f"max_num_seqs ({settings.max_num_seqs}) is more than max_num_batched_tokens ({step_tokens}), "
            "but each sequence in a step needs a token. Lower the first or raise the second."
        )
    speculation = settings.speculative_config
    if step_tokens and speculation and speculation.num_speculative_tokens >= step_tokens:
        yield (
            f"num_speculative_tokens ({speculation.num_speculative_tokens}) and the token before them do not "
            f"fit in max_num_batched_tokens ({step_tokens}). Lower the first or raise the second."
        )
    if blocks and settings.max_model_len and blocks * settings.block_size < settings.max_model_len:
        yield (
            f"num_gpu_blocks_override gives {blocks} blocks of {settings.block_size} tokens = "
            f"{blocks * settings.block_size} tokens, too few for one request of max_model_len "
            f"({settings.max_model_len}). Raise the first or lower the second."
        )
    queued_bytes, limit_bytes = settings.max_queued_bytes, settings.memory_limit
    if settings.device == "cpu" and queued_bytes and limit_bytes and queued_bytes >= limit_bytes:
        yield (
            f"max_queued_bytes ({queued_bytes:,}) leaves nothing of memory_limit ({limit_bytes:,}) for the "
            "model. Lower the first or raise the second."
        )


def _nested(value: object, readers: Mapping[str, Reader]) -> dict[str, Any]:
    """The fields of a setting that is itself an object, or a JSON string of one."""
    if isinstance(value, str):
        value = parse_json_object(value)
    if not isinstance(value, Mapping):
        raise ValueError(f"expected an object with any of the keys {', '.join(readers)}")
    fields = {}
    for key, item in _with_plain_keys(value, "within it").items():
        if key not in readers:
            raise ValueError(_unknown(key, readers))
        if not _is_unset(item):
            try:
                fields[key] = readers[key](item)
            except ValueError as error:
                raise ValueError(f"for {key}, {error}") from None
    return fields


def _speculation(value: object) -> Speculation:
    ngram, length = choice("ngram", aliases={"[ngram]": "ngram"}), count(1, 16)
    readers = {"method": ngram, "model": ngram, "num_speculative_tokens": length}
    fields = _nested(value, readers | {"prompt_lookup_min": length, "prompt_lookup_max": length})
    fields.pop("model", None)
    default = Speculation()
    longest = fields.setdefault(
        "prompt_lookup_max", max(default.prompt_lookup_max, fields.get("prompt_lookup_min", 0))
    )
    if fields.setdefault("prompt_lookup_min", min(default.prompt_lookup_min, longest)) > longest:
        raise ValueError("prompt_lookup_min must not be more than prompt_lookup_max")
    return Speculation(**fields)


def _media_limits(value: object) -> MediaLimits:
    if isinstance(value, str) and "=" in value:  # as older versions of vLLM took it: image=2,video=0
        value = dict(item.partition("=")[::2] for item in value.split(","))
    # No request can carry video or audio, so any limit on those holds.
    fields = _nested(value, dict.fromkeys(("image", "video", "audio"), count(0, 1024)))
    return MediaLimits(image=fields.get("image", MediaLimits().image))


def _block_size(value: object) -> int:
    with suppress(ValueError):
        if (size := count(16, 128)(value)) in (16, 32, 64, 128):
            return size
    raise ValueError("expected 16, 32, 64 or 128")


def _max_model_len(value: object) -> int | None:
    return None if str(value).strip() == "-1" else count(2, 2**24)(value)  # vLLM's "as much as fits"


def _served_name(value: object) -> str:
    return text(value[0] if isinstance(value, list) and len(value) == 1 else value)


_FLOAT_TYPES = {
    alias: name
    for name, aliases in {
        "float32": ("float", "fp32", "f32", "torch.float32"),
        "float16": ("half", "fp16", "f16", "torch.float16"),
        "bfloat16": ("bf16", "torch.bfloat16"),
    }.items()
    for alias in aliases
}
_DTYPE = choice("auto", "float32", "float16", "bfloat16", aliases=_FLOAT_TYPES)
_LOADERS = {"hf": "auto", "runai_streamer": "safetensors", "fastsafetensors": "safetensors"}

_READERS: Mapping[str, Reader] = {
    "model": text,
    "revision": text,
    "served_model_name": _served_name,
    "load_format": choice("auto", "safetensors", "pt", "dummy", aliases=_LOADERS),
    "generation_config": choice("auto", "vllm"),
    "device": choice("auto", "cpu", "cuda", aliases={"gpu": "cuda"}),
    "dtype": _DTYPE,
    "kv_cache_dtype": _DTYPE,
    "quantization": choice("int8"),
    "tensor_parallel_size": count(1, 64),
    "cpu_threads": count(1, 1024),
    "enforce_eager": flag,
    "memory_limit": size_bytes,
    "gpu_memory_utilization": fraction,
    "block_size": _block_size,
    "num_gpu_blocks_override": count(1, 2**24),
    "enable_prefix_caching": flag,
    "max_model_len": _max_model_len,
    "max_num_seqs": count(1, 2**14),
    "max_num_batched_tokens": count(1, 2**20),
    "max_logprobs": count(0, 1024),
    "limit_mm_per_prompt": _media_limits,
    "speculative_config": _speculation,
    "max_queued_requests": count(0, 2**20),
    "max_queued_bytes": size_bytes,
    "request_timeout_seconds": seconds,
    "step_timeout_seconds": seconds,
}
_ENGINE_CHOOSES = frozenset(
    {
        "cpu_threads",
        "memory_limit",
        "max_model_len",
        "max_num_seqs",
        "max_num_batched_tokens",
        "max_queued_bytes",
        "step_timeout_seconds",
    }
)
