"""Which samples the current engine has been given, under which ids."""

from collections.abc import Callable

from ullage.messages.engine import Abort, Command, Delta, Submit
from ullage.serving.journal import Entry


class Dispatch:
    """Lives and dies with one engine, so nothing that an earlier engine said can be matched to a request."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._next_id = 0
        self._samples: dict[int, tuple[Entry, int]] = {}
        self._ids_of: dict[Entry, list[int]] = {}
        self._silent_ids: dict[Entry, set[int]] = {}  # samples that have given no token on this engine
        self._first_id_after_withdrawal = 0
        self._may_run_withdrawn = False

    def __len__(self) -> int:
        return len(self._ids_of)

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._ids_of

    def entries(self) -> list[Entry]:
        """In the order of their submission, which is the order in which the engine starts them."""
        return list(self._ids_of)

    @property
    def runs_one_request(self) -> bool:
        """For certain: until an engine reads an `Abort`, it goes on with what was withdrawn."""
        return len(self) == 1 and not self._may_run_withdrawn

    def has_advanced(self, entry: Entry) -> bool:
        """Whether every sample has, since any one of them could be what crashed the last engine."""
        return not self._silent_ids[entry]

    def match(self, delta: Delta) -> tuple[Entry, int] | None:
        """Note a delta, and return its request and sample, unless that was withdrawn while the step ran."""
        if delta.sequence_id >= self._first_id_after_withdrawal:
            self._may_run_withdrawn = False  # commands are read in order
        if (found := self._samples.get(delta.sequence_id)) and delta.tokens:
            self._silent_ids[found[0]].discard(delta.sequence_id)
        return found

    def submit(self, entry: Entry) -> None:
        unfinished = [index for index, sample in enumerate(entry.samples) if not sample.finish_reason]
        indices = dict(enumerate(unfinished, self._next_id))
        self._next_id += len(indices)
        self._samples |= {sequence_id: (entry, index) for sequence_id, index in indices.items()}
        self._ids_of[entry], self._silent_ids[entry] = list(indices), set(indices)
        self._send(
            Submit([entry.sequence_request(index, sequence_id) for sequence_id, index in indices.items()])
        )

    def retire(self, sequence_id: int, *, abort: bool) -> None:
        self._note_withdrawal()  # even one that the engine ended itself may be in the step in flight
        if self._samples.pop(sequence_id, None) and abort:
            self._abort([sequence_id])

    def withdraw(self, entry: Entry) -> None:
        self._silent_ids.pop(entry, None)
        if live := [
            sequence_id for sequence_id in self._ids_of.pop(entry, ()) if self._samples.pop(sequence_id, None)
        ]:
            self._abort(live)

    def _abort(self, sequence_ids: list[int]) -> None:
        self._note_withdrawal()
        self._send(Abort(sequence_ids))

    def _note_withdrawal(self) -> None:
        self._may_run_withdrawn, self._first_id_after_withdrawal = True, self._next_id
