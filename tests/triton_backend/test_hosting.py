"""The host and its two services, with stand-ins for the engine and for Triton's Python API."""

import asyncio
import importlib
import resource
import sys
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from ullage.config.environment import ROOT_PID_VARIABLE
from ullage.messages.errors import LoadError
from ullage.triton_backend import descriptors
from ullage.triton_backend.addresses import RUNTIME_FOLDER_VARIABLE, Address, own_address
from ullage.triton_backend.control import Status, ask_status
from ullage.triton_backend.courier import Courier


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """The modules that can be imported only inside a stub."""
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", MagicMock())
    monkeypatch.setenv(RUNTIME_FOLDER_VARIABLE, str(tmp_path / "runtime"))
    monkeypatch.setenv(ROOT_PID_VARIABLE, "1")
    names = ("host", "unary", "engine_service")
    modules = SimpleNamespace(
        **{name: importlib.import_module(f"ullage.triton_backend.{name}") for name in names}
    )
    monkeypatch.setattr(modules.host, "exit_with_server", lambda address: None)
    for name in ("Metrics", "gc"):
        monkeypatch.setattr(modules.engine_service, name, MagicMock())
    monkeypatch.setattr(modules.engine_service, "AsyncEngine", AsyncMock())
    return modules


@pytest.fixture
def engine_service(backend, tmp_path):
    def make(kind="MODEL", settings='{"model": "any"}'):
        (tmp_path / "model.json").write_text(settings)
        args = {
            "model_name": "llm",
            "model_version": "1",
            "model_config": "{}",
            "model_instance_kind": kind,
            "model_instance_device_id": "3",
        }
        return backend.engine_service.EngineService(args, tmp_path / "model.json")

    return make


def status(ready):
    return Status(
        model_name="llm", decoupled=True, has_chat_template=False, live=True, ready=ready, reason=""
    )


def test_is_ready_follows_the_service_and_is_false_while_the_loop_is_stuck(backend, monkeypatch):
    service, release = AsyncMock(), threading.Event()
    host = backend.host.Host(service, own_address("llm"))
    try:
        for ready in (True, False, True):
            service.status.return_value = status(ready)
            assert host.is_ready() is ready
        monkeypatch.setattr(backend.host, "_STATUS_TIMEOUT_SECONDS", 0.05)
        service.status.side_effect = lambda: release.wait(30) and status(True)
        assert host.is_ready() is False
    finally:
        release.set()
        host.close()


def test_the_unary_model_is_ready_only_while_its_target_is(backend):
    address, service = own_address("llm_unary"), AsyncMock()
    front = backend.host.Host(backend.unary.RelayService("llm_unary"), address)
    try:
        alone = ask_status(address, 30)
        assert (alone.live, alone.ready, "llm" in alone.reason) == (True, False, True)
        target = backend.host.Host(service, own_address("llm"))
        for ready in (False, True):
            service.status.return_value = status(ready)
            assert ask_status(address, 30).ready is ready
        target.close()
        assert not front.is_ready()
        own_address("llm").path.touch()  # as a killed stub leaves
        assert not front.is_ready()
    finally:
        front.close()


def test_a_socket_that_cannot_be_bound_is_the_error_that_is_reported(
    backend, engine_service, tmp_path, caplog
):
    with pytest.raises(FileNotFoundError):
        backend.host.Host(engine_service(), Address(tmp_path / "missing/a.sock", "1-1", "a", 1))
    assert not caplog.records


def test_a_failed_clean_up_does_not_hide_why_a_load_failed(backend):
    service = AsyncMock(**{"start.side_effect": LoadError("Too big."), "close.side_effect": OSError})
    with pytest.raises(LoadError, match="Too big"):
        backend.host.Host(service, own_address("llm"))


def run_started(backend, service, work):
    engine = backend.engine_service.AsyncEngine.start.return_value = MagicMock(close=AsyncMock())
    engine.statistics.return_value = SimpleNamespace(refusals={})

    async def main():
        courier = Courier()
        await service.start(courier)
        await work(engine, courier)
        await service.close()
        await courier.close()

    asyncio.run(main())


@pytest.mark.parametrize(("kind", "device_index"), [("GPU", 3), ("MODEL", 0), ("CPU", 0)])
def test_only_a_gpu_instance_takes_tritons_device(backend, engine_service, kind, device_index):
    run_started(backend, engine_service(kind), AsyncMock())
    assert backend.engine_service.AsyncEngine.start.call_args.kwargs["device_index"] == device_index


def test_tensor_parallelism_needs_a_model_instance(engine_service):
    settings = '{"model": "any", "tensor_parallel_size": 2}'
    engine_service("MODEL", settings)
    with pytest.raises(LoadError, match="KIND_MODEL"):
        engine_service("GPU", settings)


def test_endings_that_come_together_publish_the_last_figures_once_ahead_of_them_all(
    backend, engine_service, monkeypatch
):
    service, heard = engine_service(), []

    async def end(engine, call, caller, before_final):
        engine.statistics.return_value = SimpleNamespace(refusals={}, label=call)
        before_final()
        await caller.run(lambda: heard.append(f"final {call}"))

    async def work(engine, courier):
        publish = backend.engine_service.Metrics.return_value.publish
        publish.side_effect = lambda statistics, _: heard.append(f"figures {statistics.label}")
        for batch in ("ab", "c"):
            await asyncio.gather(*(service.answer(call, courier) for call in batch))

    monkeypatch.setattr(backend.engine_service, "answer", end)
    monkeypatch.setattr(backend.engine_service, "_PUBLISH_INTERVAL_SECONDS", 600)
    run_started(backend, service, work)
    assert heard == ["figures b", "final a", "final b", "figures c", "final c"]


@pytest.mark.parametrize(
    ("soft", "hard", "raised"), [(1024, 4096, 4096), (1024, 1 << 20, 65_536), (1 << 20, 1 << 20, 1 << 20)]
)
def test_the_descriptor_limit_rises_within_the_hard_one_and_never_falls(monkeypatch, soft, hard, raised):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    monkeypatch.setattr(resource, "setrlimit", setrlimit := MagicMock())
    descriptors.raise_descriptor_limit()
    setrlimit.assert_called_once_with(resource.RLIMIT_NOFILE, (raised, hard))
