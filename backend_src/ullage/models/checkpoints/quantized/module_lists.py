"""Turns a config's list of modules into rules. An entry is a name, a glob, or a pattern after `re:`."""

import re
from collections.abc import Iterable, Iterator

from ullage.config.quantization import MatrixRole, Rule, Scheme, with_expert
from ullage.models.checkpoints.quantized.config_keys import Config, read_key

EVERY_ROLE: tuple[MatrixRole, ...] = ("embedding", "head", "layer")


def left_out_rules(config: Config, *keys: str) -> Iterator[Rule]:
    return module_rules(
        [name for key in keys for name in read_key(config, key, list[str], [])], None, EVERY_ROLE
    )


def module_rules(names: list[str], scheme: Scheme | None, roles: tuple[MatrixRole, ...]) -> Iterator[Rule]:
    if globs := [name for name in names if not name.startswith("re:")]:
        yield Rule(any_of(globs), scheme, roles)
    yield from (Rule(f"^(?:{name[3:]})", scheme, roles) for name in names if name.startswith("re:"))


def any_of(globs: Iterable[str]) -> str:
    """Each stands for whole parts of a name, between dots: `mlp.gate` is not in `mlp.gate_proj`."""
    modules = {with_expert(glob.strip(".").removesuffix(".weight"), "0") for glob in globs}
    choices = "|".join(".*".join(map(re.escape, module.split("*"))) for module in sorted(modules))
    return rf"(?:^|\.)(?:{choices})(?:\.|$)"
