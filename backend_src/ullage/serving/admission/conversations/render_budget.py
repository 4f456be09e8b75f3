"""A bound on a template's work. Some, such as Gemma 4's, go through all the messages again for each one.

A thread cannot be interrupted from outside, so a template reads the clock whenever it looks something up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic, thread_time
from typing import Any

from ullage.messages.errors import InvalidRequestError

# Of the thread's CPU time, for all the renderings of one request.
QUICK_RENDER_SECONDS = 0.2
MAX_RENDER_SECONDS = 4.0
_SEARCH_SECONDS = 2.0  # the rest is kept for the prompt itself
_SECONDS_PER_MESSAGE = 1e-4  # more, so that no length is too much for a template that reads each one once


class SlowRenderError(InvalidRequestError):
    pass


class _Spent(BaseException):
    """Not an Exception, which would be taken for the template's refusal."""


class _Budget:
    def __init__(self, seconds: float) -> None:
        self.start = thread_time()
        self._end = self.start + seconds
        self.earliest_end = monotonic() + seconds  # that clock is read without a system call

    def check(self) -> None:
        if (left := self._end - thread_time()) <= 0:
            raise _Spent
        self.earliest_end = monotonic() + left


_BUDGET: ContextVar[_Budget | None] = ContextVar("render_budget", default=None)


def allowed_seconds(message_count: int) -> float:
    return MAX_RENDER_SECONDS + _SECONDS_PER_MESSAGE * message_count


@contextmanager
def render_budget(seconds: float) -> Iterator[None]:
    token = _BUDGET.set(_Budget(seconds))
    try:
        yield
    except _Spent:
        raise SlowRenderError(
            f"The model's chat template needs more than {seconds:.1f} s of CPU time for this conversation. "
            "Send fewer messages, calls or tools."
        ) from None
    finally:
        _BUDGET.reset(token)


def has_time_to_search() -> bool:
    budget = _BUDGET.get()
    return budget is None or thread_time() - budget.start < _SEARCH_SECONDS


def keep_to_budget(template: str) -> None:
    """Call it before each rendering. transformers keeps a Jinja environment for each template."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(template).environment
    for name in ("getattr", "getitem"):
        if name not in vars(environment):
            setattr(environment, name, _checking(getattr(environment, name)))
    if budget := _BUDGET.get():
        budget.check()


def _checking(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def checked(owner: Any, key: Any) -> Any:
        if (budget := _BUDGET.get()) and monotonic() >= budget.earliest_end:
            budget.check()
        return look_up(owner, key)

    return checked
