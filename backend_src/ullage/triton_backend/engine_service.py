"""The async engine as a Triton model: loading it, answering through it, and reporting on it."""

import asyncio
import gc
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path

from ullage.config.environment import OVERRIDES_VARIABLE, ROOT_PID_VARIABLE
from ullage.config.parsing import read_settings
from ullage.config.settings import Settings
from ullage.messages.errors import InvalidRequestError, LoadError, UnavailableError
from ullage.messages.status import Health, RequestSummary
from ullage.serving.engine import AsyncEngine
from ullage.triton_backend.answering import answer
from ullage.triton_backend.calls import Call, Caller, Unreadable, failure_of
from ullage.triton_backend.control import Status
from ullage.triton_backend.courier import Courier
from ullage.triton_backend.metrics import Metrics, enabled_prefixes
from ullage.triton_backend.stub import warn_of_small_shared_memory

_PUBLISH_INTERVAL_SECONDS = 0.25
_LOADING = Health(live=True, ready=False, reason="The model is loading")


class EngineService:
    def __init__(self, args: dict[str, str], settings_path: Path) -> None:
        self._model_name = args["model_name"]
        self._settings = read_settings(settings_path, json.loads(os.environ.get(OVERRIDES_VARIABLE, "{}")))
        self._device_index = _device_index(args, self._settings)
        parameters = json.loads(args["model_config"]).get("parameters", {})
        prefixes = enabled_prefixes(parameters.get("REPORT_CUSTOM_METRICS", {}).get("string_value", ""))
        self._metrics = Metrics(self._model_name, args["model_version"], prefixes)
        self._unreadable_count = 0
        self._engine: AsyncEngine | None = None
        self._publisher: asyncio.Task[None] | None = None
        self._publish_is_queued = False

    async def start(self, courier: Courier) -> None:
        self._courier = courier
        warn_of_small_shared_memory()
        os.environ.setdefault(ROOT_PID_VARIABLE, str(os.getppid()))
        self._engine = engine = await AsyncEngine.start(
            self._settings, device_index=self._device_index, on_finished=self._record
        )
        courier.run(partial(self._metrics.create, engine.limits.max_model_len))
        self._publish()
        await courier.run(lambda: None)  # so that a loaded model has its series
        self._publisher = asyncio.create_task(self._publish_for_ever())
        # A full collection over everything that loading imported would pause every stream.
        gc.collect()
        gc.freeze()

    async def status(self) -> Status:
        health = _LOADING if self._engine is None else self._engine.health()
        return Status(
            model_name=self._model_name,
            decoupled=True,
            has_chat_template=self._engine is not None and self._engine.chat_template is not None,
            live=health.live,
            ready=health.ready,
            reason=health.reason,
        )

    async def answer(self, call: Call, caller: Caller) -> None:
        if self._engine is None:
            await caller.fail(failure_of(UnavailableError(f"{_LOADING.reason}; try again")))
            return
        if isinstance(call, Unreadable):
            self._unreadable_count += 1
        await answer(self._engine, call, caller, before_final=self._publish)

    async def drain(self, timeout_seconds: float) -> None:
        if self._engine is not None:
            await self._engine.drain(timeout_seconds)

    async def close(self) -> None:
        if self._publisher is not None:
            self._publisher.cancel()
        if self._engine is None:  # `start` may never have run; with no series yet, this makes no round trip
            self._metrics.close()
            return
        await self._engine.close()
        await self._courier.run(self._metrics.close)

    def _record(self, summary: RequestSummary) -> None:
        """Called before the request's last update can be read, so this errand goes ahead of its FINAL."""
        self._courier.run(partial(self._metrics.observe, summary))

    def _publish(self) -> None:
        """Endings that come together share one errand, which is ahead of all their FINALs.

        No figures are missed: they are stored before the flag is read, and read after it is cleared.
        """
        assert self._engine is not None
        statistics = self._engine.statistics()
        refusals = Counter(statistics.refusals) + Counter({InvalidRequestError.code: self._unreadable_count})
        self._latest_figures = statistics, refusals
        if not self._publish_is_queued:
            self._publish_is_queued = True
            self._courier.run(self._publish_latest)

    def _publish_latest(self) -> None:
        """On the courier's thread."""
        self._publish_is_queued = False
        self._metrics.publish(*self._latest_figures)

    async def _publish_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_INTERVAL_SECONDS)
            self._publish()


def _device_index(args: dict[str, str], settings: Settings) -> int:
    if args["model_instance_kind"] != "GPU":
        return 0
    if settings.tensor_parallel_size > 1:
        raise LoadError(
            f"tensor_parallel_size is {settings.tensor_parallel_size}, but a KIND_GPU instance has one GPU. "
            "Put `instance_group [{ count: 1, kind: KIND_MODEL }]` in config.pbtxt."
        )
    return int(args["model_instance_device_id"])
