"""A bound on a template's work. Some, such as Gemma 4's, go through all the messages again for each one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ullage.messages.errors import InvalidRequestError

MAX_RENDER_STEPS = 100_000_000  # calls of Python functions, of which Jinja makes a few for each look-up
_MIN_COUNTED_TURNS = 512  # counting slows a template down


class _Spent(BaseException):
    """Not an Exception, which would be taken for the template's refusal."""


@contextmanager
def render_budget(turn_count: int) -> Iterator[None]:
    """A thread cannot be interrupted from outside, so it counts its own steps."""
    step_count = 0

    def count(*_: object) -> None:
        nonlocal step_count
        step_count += 1
        if step_count > MAX_RENDER_STEPS:
            raise _Spent

    earlier = sys.gettrace()
    try:
        if turn_count >= _MIN_COUNTED_TURNS:
            sys.settrace(count)
        yield
    except _Spent:
        raise InvalidRequestError(
            f"The model's chat template needs more than {MAX_RENDER_STEPS} steps for these {turn_count} "
            "messages and calls. Send fewer."
        ) from None
    finally:
        sys.settrace(earlier)
