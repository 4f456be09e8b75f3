"""Which samples the current engine has been given, under which ids."""

from collections.abc import Callable, Iterator
from itertools import count

from ullage.messages.engine import Abort, Command, Submit
from ullage.serving.journal import Entry


class Dispatch:
    """Lives and dies with one engine, so nothing that an earlier engine said can be matched to a request."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._ids: Iterator[int] = count()
        self._samples: dict[int, tuple[Entry, int]] = {}
        self._ids_of: dict[Entry, list[int]] = {}

    def __len__(self) -> int:
        return len(self._ids_of)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._ids_of

    def entries(self) -> list[Entry]:
        """In the order of their submission, which is the order in which the engine starts them."""
        return list(self._ids_of)

    def sample_of(self, sequence_id: int) -> tuple[Entry, int] | None:
        return self._samples.get(sequence_id)

    def submit(self, entry: Entry) -> None:
        indices = {
            next(self._ids): index for index, sample in enumerate(entry.samples) if not sample.finish_reason
        }
        self._samples |= {sequence_id: (entry, index) for sequence_id, index in indices.items()}
        self._ids_of[entry] = list(indices)
        self._send(
            Submit([entry.sequence_request(index, sequence_id) for sequence_id, index in indices.items()])
        )

    def retire(self, sequence_id: int, *, abort: bool) -> None:
        del self._samples[sequence_id]
        if abort:
            self._send(Abort([sequence_id]))

    def withdraw(self, entry: Entry) -> None:
        if live := [
            sequence_id for sequence_id in self._ids_of.pop(entry, ()) if self._samples.pop(sequence_id, None)
        ]:
            self._send(Abort(live))
