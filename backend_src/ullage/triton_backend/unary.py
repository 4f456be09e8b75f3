"""The non-decoupled front, for clients that cannot stream. `NAME_unary` passes its requests to `NAME`."""

from msgspec.structs import replace

from ullage.messages.errors import LoadError
from ullage.triton_backend.calls import Call, Caller, Generate
from ullage.triton_backend.control import Status
from ullage.triton_backend.courier import Courier
from ullage.triton_backend.host import Service
from ullage.triton_backend.hosted_model import HostedModel
from ullage.triton_backend.relay import is_ready, relay

_SUFFIX = "_unary"


class TritonPythonModel(HostedModel):
    decoupled = False

    def make_service(self, args: dict[str, str]) -> Service:
        return RelayService(args["model_name"])


class RelayService:
    """Admission and draining are the other model's, so there is no state here to start or stop."""

    def __init__(self, model_name: str) -> None:
        if not model_name.endswith(_SUFFIX):
            raise LoadError(f"Name this model after the one that it fronts, followed by {_SUFFIX}.")
        self._model_name = model_name
        self._target_name = model_name.removesuffix(_SUFFIX)

    async def status(self) -> Status:
        """Live whatever becomes of the other model, since restarting this one would mend nothing."""
        ready = await is_ready(self._target_name)
        return Status(
            model_name=self._model_name,
            decoupled=False,
            has_chat_template=False,
            live=True,
            ready=ready,
            reason="" if ready else f"The model {self._target_name}, which it fronts, is not ready",
        )

    async def answer(self, call: Call, caller: Caller) -> None:
        whole = replace(call, stream=False) if isinstance(call, Generate) else call
        await relay(self._target_name, whole, caller)

    async def start(self, courier: Courier) -> None:
        pass

    async def drain(self, timeout_seconds: float) -> None:
        pass

    async def close(self) -> None:
        pass
