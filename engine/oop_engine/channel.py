"""Sends and receives length-prefixed pickles over a socket."""

import pickle
import socket
import struct
import sys
from typing import Any

UNLIMITED_MESSAGE_BYTES = 1 << 62
_LENGTH_PREFIX = struct.Struct("!Q")


class Channel:
    """One end of a connection that carries pickled messages."""

    # Windows rejects `MSG_WAITALL` on a socket with a timeout.
    receive_flags = 0 if sys.platform == "win32" else socket.MSG_WAITALL

    def __init__(
        self, connection: socket.socket, max_message_bytes: int = UNLIMITED_MESSAGE_BYTES
    ) -> None:
        self.socket = connection
        self._max_message_bytes = max_message_bytes
        self.has_partial_message = False
        """Whether an interrupt left a message partly sent or read, so that no more can follow."""

    def send_message(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.has_partial_message = True
        self.socket.sendall(_LENGTH_PREFIX.pack(len(data)) + data)
        self.has_partial_message = False

    def receive_message(self) -> Any:
        """Return the next message. Raise `EOFError` if it is too large or the peer has closed."""
        (size,) = _LENGTH_PREFIX.unpack(self._read_bytes(_LENGTH_PREFIX.size))
        self.has_partial_message = True
        if size > self._max_message_bytes:
            raise EOFError(
                f"message size {size:,} exceeds max_message_bytes={self._max_message_bytes:,}"
            )
        data = self._read_bytes(size)
        self.has_partial_message = False
        return pickle.loads(data)

    def _read_bytes(self, size: int) -> bytes:
        chunks = []
        while size:
            chunk = self.socket.recv(min(size, 1 << 24), self.receive_flags)
            if not chunk:
                raise EOFError
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)
