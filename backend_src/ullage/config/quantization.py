"""Which matrices of a checkpoint are quantised, and how."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import regex
from msgspec import Struct

MatrixRole = Literal["embedding", "head", "layer"]

MATCH_TIMEOUT_SECONDS = 5

# The types of GGUF's blocks that are read. Each is a packing of its own, with these codes.
GGML_CODES = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q4_K"), "uint4"),
    **dict.fromkeys(("Q5_0", "Q5_1", "Q5_K"), "uint5"),
    "Q6_K": "uint6",
    "Q8_0": "uint8",
}

_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_compiled = lru_cache(maxsize=8192)(regex.compile)  # unlike `re`, it can give up on a config's pattern


class Scheme(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one matrix is stored."""

    packing: str  # a key of the registry of packings
    codes: str  # as `ullage_kernels.formats.Codes`
    group_size: int = 0  # columns that share a scale, or 0 for the whole row
    group_rows: int = 1  # rows that share it
    scale_dtype: str = "float16"  # as torch names it
    symmetric: bool = True  # the zero is the middle code
    activation_order: bool = False  # a table says which group each column is in
    # For packings whose writers disagree on names: what follows the name of the matrix in those of its parts.
    codes_suffix: str = ""
    scale_suffix: str = "_scale"


class Rule(Struct, frozen=True):
    """What a config says of the modules in whose names a regular expression is found."""

    pattern: str
    scheme: Scheme | None  # None leaves them in floats
    roles: tuple[MatrixRole, ...] = ("layer",)

    def matches(self, module: str) -> bool:
        return _compiled(self.pattern).search(module, timeout=MATCH_TIMEOUT_SECONDS) is not None


class StoredQuantization(Struct, frozen=True, kw_only=True):
    """Has `schemes`, from the weight files' headers, when there are files. Otherwise the config's `rules`."""

    method: str  # vLLM's name for it
    schemes: dict[str, Scheme] = {}  # experts that agree have one entry, with `{}` for their index
    rules: tuple[Rule, ...] = ()  # the first that matches holds

    def scheme_of(self, names: Sequence[str], role: MatrixRole = "layer") -> Scheme | None:
        """The scheme of the matrix that has one of these names when it is in floats, or None if it is.

        `{}` in a name stands for every expert, and asks for the scheme that they all have.
        """
        for name in names:
            if scheme := self.schemes.get(name) or self.schemes.get(with_expert(name, "{}")):
                return scheme
        modules = [name.removesuffix(".weight").replace("{}", "0") for name in names]
        matching = (rule for rule in self.rules if role in rule.roles and any(map(rule.matches, modules)))
        return next((rule.scheme for rule in matching), None)


def with_expert(name: str, index: str) -> str:
    """The name with another index in the place of an expert's, if it has one."""
    return _EXPERT_INDEX.sub(index, name)
