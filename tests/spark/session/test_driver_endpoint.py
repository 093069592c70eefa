"""Authentication and encryption of the connection between a task and the driver."""

import datetime
import pickle
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from oop_engine.capture.task_messages import CaptureConfig, TaskMetrics
from oop_engine.channel import Channel
from oop_engine.executor.driver_client import DriverClient
from oop_engine.executor.rpc_messages import RegisterTask, RegisterTaskResponse
from oop_engine.executor.tls_channel import MAX_MESSAGE_BYTES, TlsChannel, get_client_context
from oop_engine.shared_key import SharedKey
from oop_engine.values.saved_value import restore_value, save_value
from pytest_oop.spark.session.driver_endpoint import DriverEndpoint, listeners

REGISTRATION = RegisterTask(1, 1, 0, 0, 0)


class FileCreatingPickle:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class RecordingListener:
    """An action that accepts one task and stores its messages."""

    def __init__(self):
        self.messages = []
        self.receive_message = self.messages.append
        self.closed_event = threading.Event()
        self.mark_closed = self.closed_event.set

    def register_task(self, registration, channel):
        self.channel = channel
        channel.send_message(pickle.dumps(RegisterTaskResponse(CaptureConfig())))
        return self


@pytest.fixture
def endpoint():
    with DriverEndpoint("127.0.0.1", "127.0.0.1") as server:
        yield server


@pytest.fixture
def certificate_path(tmp_path):
    """A PEM file with a self-signed certificate and its private key."""
    private_key = Ed25519PrivateKey.generate()
    name = x509.Name.from_rfc4514_string("CN=localhost")
    validity = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    builder = x509.CertificateBuilder(name, name, private_key.public_key(), 1, *validity)
    pem = serialization.Encoding.PEM
    path = tmp_path / "server.pem"
    path.write_bytes(
        builder.sign(private_key, None).public_bytes(pem)
        + private_key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return path


@contextmanager
def serve_one_connection(handle_connection):
    """Yield the address of a loopback server, and the future of `handle_connection`'s result."""

    def accept_connection():
        with server.accept()[0] as connection:
            return handle_connection(connection)

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(30)
        yield server.getsockname(), pool.submit(accept_connection)


def read_until_disconnect(connection):
    chunks = []
    with suppress(ConnectionError):
        while chunk := connection.recv(4096):
            chunks.append(chunk)
    return b"".join(chunks)


def test_endpoint_rejects_wrong_key_and_keeps_serving(endpoint):
    host, port, key, *_ = endpoint.address
    with pytest.raises(ssl.SSLError):
        TlsChannel.connect_to_driver(host, port, SharedKey())
    channel = TlsChannel.connect_to_driver(host, port, key)
    with channel.socket:
        assert channel.socket.version() == "TLSv1.3"
        channel.send_message(REGISTRATION)
        assert pickle.loads(channel.receive_message()) is None  # No action is listening.


def test_endpoint_rejects_tls_client_without_key(endpoint):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection(endpoint.address[:2]) as connection, pytest.raises(ssl.SSLError):
        context.wrap_socket(connection)


def test_endpoint_unpickles_nothing_from_plain_text_client(endpoint, tmp_path):
    with socket.create_connection(endpoint.address[:2]) as connection:
        Channel(connection).send_message(FileCreatingPickle(tmp_path / "unpickled"))
        read_until_disconnect(connection)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("is_trusted", "expected_message"),
    [(False, "CERTIFICATE_VERIFY_FAILED"), (True, "instead of using the shared key")],
)
def test_client_rejects_server_with_certificate_instead_of_key(
    certificate_path, is_trusted, expected_message
):
    key = SharedKey()
    if is_trusted:
        get_client_context(key).load_verify_locations(certificate_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)

    def run_handshake(connection):
        context.wrap_socket(connection, server_side=True).close()

    with (
        serve_one_connection(run_handshake) as (address, _),
        pytest.raises(ssl.SSLError, match=expected_message),
    ):
        TlsChannel.connect_to_driver(*address, key)


def test_message_is_encrypted_in_transit():
    key = SharedKey()

    def receive_ciphertext_and_message(connection):
        channel = TlsChannel.accept_task(connection, key)
        with channel.socket:
            ciphertext = socket.socket.recv(channel.socket, 4096, socket.MSG_PEEK)
            return ciphertext, channel.receive_message()

    with serve_one_connection(receive_ciphertext_and_message) as (address, future):
        channel = TlsChannel.connect_to_driver(*address, key)
        with channel.socket:
            channel.send_message("Rossi Toscana")
            ciphertext, message = future.result()
    assert message == "Rossi Toscana"
    assert ciphertext and b"Rossi" not in ciphertext


def test_endpoint_rejects_oversized_message_from_its_header(endpoint):
    channel = TlsChannel.connect_to_driver(*endpoint.address[:3])
    with channel.socket:
        channel.socket.sendall(struct.pack("!Q", MAX_MESSAGE_BYTES + 1))
        assert read_until_disconnect(channel.socket) == b""


def test_task_sends_final_metrics_on_request(endpoint, monkeypatch):
    monkeypatch.setitem(listeners, 1, listener := RecordingListener())
    client = DriverClient._register_task(endpoint.address, REGISTRATION)
    large_metrics = TaskMetrics(dict.fromkeys(range(100_000), 1))
    final_metrics = TaskMetrics({0: 7})
    client.get_final_metrics = lambda: final_metrics
    client.send_metrics(large_metrics)
    listener.channel.request_final_report()
    assert listener.closed_event.wait(30)
    assert listener.messages == [large_metrics, final_metrics]


def test_key_is_absent_from_repr_and_from_saved_values(endpoint):
    key = endpoint.address.shared_key
    assert "shared_key=SharedKey()," in repr(endpoint.address)
    saved_address = save_value(endpoint.address, 10_000)
    assert key._value not in saved_address.data
    assert restore_value(saved_address).port == endpoint.address.port
    assert pickle.loads(pickle.dumps(key)) == key != SharedKey()
