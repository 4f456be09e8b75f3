"""The entry point of an engine process. It ties itself to its parent before the slow imports begin."""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
from contextlib import suppress

from msgspec import json

from ullage.execution.worker.channel import ChannelClosedError
from ullage.messages.engine import Placement

_PR_SET_PDEATHSIG = 1


def main() -> None:
    placement = json.decode(sys.argv[1], type=Placement)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != placement.parent_pid:
        return  # the parent died before the signal was armed
    # A service manager signals every process at once, and streams cannot drain without their engine.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stack_pipe = int(sys.argv[2])  # on a shared stderr the ranks' stacks would be mixed, and nameless
    faulthandler.enable(stack_pipe)
    # The supervisor asks for the stacks of a hung rank. It has them all when the signal goes on to kill it.
    faulthandler.register(signal.SIGUSR1, stack_pipe, chain=True)
    logging.basicConfig(format=f"[ullage rank {placement.rank}] %(levelname)s %(message)s")
    logging.getLogger("ullage").setLevel(logging.INFO)
    if placement.rank:
        logging.getLogger("ullage.progress").setLevel(logging.WARNING)

    gc.disable()  # collections would walk torch's and Numba's modules again and again, and free nothing
    from ullage.execution.worker.rank import run_rank

    gc.freeze()
    gc.enable()
    with suppress(ChannelClosedError):
        run_rank(placement)


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        logging.exception("The engine failed")
        os._exit(1)  # an orderly exit could wait for ever on a collective or a device
    os._exit(0)
