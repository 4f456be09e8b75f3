"""Turns a kernel into machine code, and keeps that code between starts."""

import hashlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import numba
import torch
from numba import types
from numba.extending import register_jitable

from ullage_kernels.cpu.language import target
from ullage_kernels.cpu.language.pointers import PointerType
from ullage_kernels.cpu.language.specializing import Constants, ConstantsType, digest_of

# Without Numba's runtime, code that would allocate does not compile.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}

routine = register_jitable(no_cfunc_wrapper=True, **_OPTIONS)
"""Marks a function that kernels call. It is compiled for the types of its arguments."""

inlined = register_jitable(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)
"""Marks a routine that takes or returns tiles, which stay in registers only if it is inlined."""


@cache
def compiled(kernel: Callable[..., Any], variant: Hashable = torch.float32) -> Callable[[Any], Any]:
    """Return the machine code of `kernel(job)`, whose job is a NamedTuple of numbers and addresses.

    The job's annotations fix its types. `variant` is the dtype of its `Stored` pointers, or the value of its
    `Constants`. A call does no dispatch, so no value can cause another compilation.
    """
    name = _element(variant) if isinstance(variant, torch.dtype) else digest_of(variant)
    signature = (_numba_type(kernel.__annotations__["job"], variant),)
    jit = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
    if (folder := _cache_folder()) is not None:
        try:
            # One folder for each variant: Numba numbers the variants in a folder without a lock.
            return _cached_in(folder / f"{kernel.__name__}-{name}", jit(kernel)).compile(signature)
        except numba.core.errors.NumbaError:
            raise
        except Exception as error:  # a full disk, or a damaged file
            _warn_uncached(folder, error)
    return jit(kernel).compile(signature)


def _cached_in(folder: Path, dispatcher: Any) -> Any:
    shared_setting = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = shared_setting
    # Numba falls back on folders that are not named for the sources, where stale code could be found.
    if not Path(dispatcher.stats.cache_path).is_relative_to(folder):
        raise OSError(f"{folder.name} cannot be written")
    return dispatcher


def _numba_type(hint: Any, variant: Hashable) -> Any:
    if hint in _SCALARS:
        return _SCALARS[hint]
    if hint == Constants:
        return ConstantsType(variant)
    if get_origin(hint) is Annotated:
        return PointerType(hint.__metadata__[0] or _element(variant))
    if get_origin(hint) is tuple:
        return types.Tuple([_numba_type(item, variant) for item in get_args(hint)])
    return types.NamedTuple([_numba_type(field, variant) for field in hint.__annotations__.values()], hint)


def _element(dtype: Hashable) -> str:
    return str(dtype).removeprefix("torch.")


def _source_digest() -> str:
    """Numba notices edits only to a kernel's own file, so the cache is named for all the sources."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {target.NAME} {target.FEATURES}".encode())
    package = Path(__file__).parents[2]
    for source in sorted([*package.glob("*.py"), *package.glob("cpu/**/*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


_DIGEST = _source_digest()  # at import: after a later edit, the code in memory would be kept under a new name


@cache
def _cache_folder() -> Path | None:
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(parent, "ullage", f"kernels-{_DIGEST}")
    try:
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home
        _warn_uncached(folder, error)
        return None
    return folder


def _warn_uncached(folder: Path, error: Exception) -> None:
    logging.getLogger("ullage").warning(
        "CPU kernels are compiled at every start, because their cache %s is unusable (%r). "
        "Delete it, or set NUMBA_CACHE_DIR to a writable folder.",
        folder,
        error,
    )
