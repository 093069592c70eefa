"""The channel between a task and the driver: TLS 1.3, authenticated by the run's pre-shared key."""

import socket
import ssl
from contextlib import suppress
from functools import cache
from typing import Self

from oop_engine.channel import Channel
from oop_engine.shared_key import SharedKey

CONNECT_TIMEOUT_SECONDS = 5.0
"""The timeout for connecting to the driver, whose port a firewall may silently block."""
HANDSHAKE_TIMEOUT_SECONDS = 60.0
"""Longer than the connect timeout, because a busy Python process must answer."""
MAX_MESSAGE_BYTES = 512 << 20
_PSK_IDENTITY = "pytest-oop"


class TlsChannel(Channel):
    """A channel whose peer has proved that it has the shared key.

    OpenSSL does not allow two threads to use one connection at once, and `SSLSocket.shutdown`
    disables encryption. The methods that end a connection therefore act on the TCP socket below.
    """

    receive_flags = 0  # `SSLSocket.recv` rejects all flags.

    @classmethod
    def connect_to_driver(cls, host: str, port: int, key: SharedKey) -> Self:
        """Raise `OSError` unless the server has `key`. The handshake timeout remains set."""
        context = get_client_context(key)
        with socket.create_connection((host, port), CONNECT_TIMEOUT_SECONDS) as connection:
            _configure_socket(connection)
            tls_socket = context.wrap_socket(connection)
        # Packages such as `truststore` make every context trust the system's certificates.
        if not tls_socket.session_reused:
            tls_socket.close()
            raise ssl.SSLError(f"{host}:{port} sent a certificate instead of using the shared key")
        return cls(tls_socket, MAX_MESSAGE_BYTES)

    @classmethod
    def accept_task(cls, connection: socket.socket, key: SharedKey) -> Self:
        """Take ownership of `connection`. Raise `OSError` unless the client has `key`."""
        _configure_socket(connection)
        tls_socket = _get_server_context(key).wrap_socket(connection, server_side=True)
        tls_socket.settimeout(None)
        return cls(tls_socket, MAX_MESSAGE_BYTES)

    def request_final_report(self) -> None:
        """Ask the task to send its final metrics and disconnect. Any thread may call this."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)

    def wait_for_final_report_request(self) -> None:
        """Block until the driver calls `request_final_report`, or either side disconnects."""
        with suppress(OSError):
            socket.socket.recv(self.socket, 1)

    def disconnect(self) -> None:
        """End the connection in both directions. Any thread may call this."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


def _configure_socket(connection: socket.socket) -> None:
    connection.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
    # Nagle's algorithm would delay the first message after the handshake by 40 ms.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@cache
def get_client_context(key: SharedKey) -> ssl.SSLContext:
    """Return a context that requires a certificate and trusts none, so only `key` can succeed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.set_psk_client_callback(lambda hint: (_PSK_IDENTITY, key.derive_key(b"tls")))
    return context


@cache
def _get_server_context(key: SharedKey) -> ssl.SSLContext:
    """Return a context that has no certificate, so only a handshake with `key` can succeed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    context.set_psk_server_callback(lambda identity: key.derive_key(b"tls"))
    return context
