"""Bounds the work that a request's schemas cause. References let a small schema stand for a vast one."""

from ullage_client.gateway.errors import FieldError

MAX_STEPS = 50_000
_ITEMS_IN_A_STEP = 16


class Allowance:
    """A step is a few microseconds: one look at a schema, or some characters or values that are scanned."""

    def __init__(self) -> None:
        self._step_count = 0

    def spend(self, steps: int = 1, *, scanned: int = 0) -> None:
        """Once this has raised, it always does."""
        self._step_count += steps + scanned // _ITEMS_IN_A_STEP
        if self._step_count > MAX_STEPS:
            raise FieldError(
                "tools",
                f"With their references followed, the schemas in `tools` take {MAX_STEPS} steps or more to "
                "read. Simplify them, or name one tool in `tool_choice`.",
            )
