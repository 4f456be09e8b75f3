"""An engine process's end of a socket pair. Sending blocks when the reader is behind, which bounds it."""

import socket
from collections import deque
from typing import Any

from ullage.messages.framing import FrameReader, frame

_READ_BYTES = 1 << 16


class ChannelClosedError(Exception):
    """The other process has gone."""


class Channel:
    def __init__(self, descriptor: int, message_type: Any) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._reader = FrameReader(message_type)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._received: deque[Any] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *messages: object) -> None:
        try:
            self._socket.sendall(b"".join(map(frame, messages)))
        except ConnectionError as error:
            raise ChannelClosedError from error

    def receive(self, *, wait: bool = True) -> Any:
        """The next message, or None if there is none yet and `wait` is off."""
        while not self._received:
            # The rest of a large message is on its way, and the commands behind it must not wait for steps.
            flags = 0 if wait or self._reader.is_partial else socket.MSG_DONTWAIT
            try:
                count = self._socket.recv_into(self._buffer, 0, flags)
            except BlockingIOError:
                return None
            except ConnectionError:
                count = 0
            if not count:
                raise ChannelClosedError
            self._received.extend(self._reader.feed(self._buffer[:count]))
        return self._received.popleft()
