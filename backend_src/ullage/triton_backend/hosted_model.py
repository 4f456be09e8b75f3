"""What Triton calls on both of our models, once they have said which service they run."""

import json
import logging
from typing import Any, ClassVar

import triton_python_backend_utils as pb_utils

from ullage.config.parsing import SettingsError
from ullage.messages.errors import LoadError
from ullage.triton_backend.addresses import failure_path, own_address
from ullage.triton_backend.host import Host, Service
from ullage.triton_backend.stub import prepare_stub, unlink_shared_memory
from ullage.triton_backend.tensors import complete_config

logger = logging.getLogger("ullage")


class HostedModel:
    decoupled: ClassVar[bool]

    def make_service(self, args: dict[str, str]) -> Service:
        raise NotImplementedError

    @classmethod
    def auto_complete_config(cls, config: Any) -> Any:
        unlink_shared_memory()
        return complete_config(config, decoupled=cls.decoupled)

    def initialize(self, args: dict[str, str]) -> None:
        prepare_stub(args["model_name"])
        address = own_address(args["model_name"])
        try:
            self._check_transaction_policy(json.loads(args["model_config"]))
            self._host = Host(self.make_service(args), address)
        except Exception as error:
            expected = isinstance(error, LoadError | SettingsError)
            reason = str(error) if expected else f"{type(error).__name__}: {error}"
            logger.error("%s", reason, exc_info=not expected)
            failure_path(address).write_text(
                f"{args['model_name']} did not load. {reason}", "utf-8", "replace"
            )
            raise pb_utils.TritonModelException(reason) from None

    def execute(self, requests: list[Any]) -> None:
        self._host.execute(requests)

    def is_ready(self) -> bool:
        """Called by Triton from release 26.03 on."""
        return self._host.is_ready()

    def finalize(self) -> None:
        self._host.close()

    def _check_transaction_policy(self, config: dict[str, Any]) -> None:
        if bool(pb_utils.using_decoupled_model_transaction_policy(config)) != self.decoupled:
            raise LoadError(
                f"Put `model_transaction_policy {{ decoupled: {str(self.decoupled).lower()} }}` "
                "in config.pbtxt, or leave Triton's auto-complete on."
            )
