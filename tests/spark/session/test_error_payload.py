"""The failure that a task embeds in Spark's error when it cannot reach the driver."""

import base64
import pickle
import sys
import zlib

import pytest

from oop_engine.capture.failure_collector import FailureCollector
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.task_messages import CaptureConfig
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.executor.error_payload import (
    MISSING_CRYPTOGRAPHY_NOTE,
    PAYLOAD_PATTERN,
    UnsentFailures,
    decode_payload,
    encode_payload,
)
from oop_engine.executor.rpc_messages import DriverAddress, RegisterTask
from oop_engine.introspection import Location
from oop_engine.shared_key import SharedKey

CANARY = "Rossi-Toscana"
ADDRESS = DriverAddress("127.0.0.1", 0, SharedKey(), can_decrypt=True)


def reject_record(record):
    error = ValueError(record)
    error.add_note(CANARY)
    raise error from KeyError("Rossi-Toscana")


@pytest.fixture
def failures(monkeypatch):
    """A failure with `CANARY` in its record, message, note, cause, source and environment."""
    monkeypatch.setenv("DATABASE_PASSWORD", CANARY)
    batches = []
    recorder = TaskRecorder(CaptureConfig(), batches.append)
    operator = Operator(OperatorKind.CALL, "udf", reject_record, 1, Location(__file__, 1, ""))
    collector = FailureCollector.create_standalone(operator, 3, recorder)
    try:
        reject_record(CANARY)
    except ValueError as error:
        recorder.finish_task(collector.defer_failure(error, CANARY, 7, 7))
    return UnsentFailures(RegisterTask(1, 1, 3, 0, 0), batches)


def get_payload_bytes(text):
    return base64.urlsafe_b64decode(PAYLOAD_PATTERN.fullmatch(text)[2])


def test_encrypted_payload_contains_whole_failure(failures):
    text = encode_payload(ADDRESS, failures)
    assert text.startswith("<oop-payload encrypted ")
    assert text != encode_payload(ADDRESS, failures)
    assert decode_payload(ADDRESS.shared_key, f"Task failed: {text}\n") == failures


@pytest.mark.parametrize("side_without_cryptography", ["executor", "driver"])
def test_signed_payload_contains_only_location_and_origin(
    failures, monkeypatch, side_without_cryptography
):
    if side_without_cryptography == "executor":
        monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    address = ADDRESS._replace(can_decrypt=side_without_cryptography != "driver")
    text = encode_payload(address, failures)
    assert CANARY.encode() in pickle.dumps(failures)
    assert CANARY.encode() not in zlib.decompress(get_payload_bytes(text)[32:])
    (batch,) = decode_payload(address.shared_key, text).batches
    assert (batch.partition, list(batch.offsets)) == (3, [7])
    assert batch.snapshots[7].stack[-1].location.function == "reject_record"
    assert batch.snapshots[7].errors[0].notes == (MISSING_CRYPTOGRAPHY_NOTE,)


@pytest.mark.parametrize("can_decrypt", [True, False])
def test_modified_truncated_and_foreign_payloads_are_ignored(can_decrypt):
    address = ADDRESS._replace(can_decrypt=can_decrypt)
    text = encode_payload(address, "message")
    data = get_payload_bytes(text)
    invalid_data = [data[:size] for size in range(len(data))] + [
        data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :] for index in range(len(data))
    ]
    invalid_text = encode_payload(address._replace(shared_key=SharedKey()), "message") + "".join(
        f"<oop-payload {scheme} {encoded_data}>"
        for scheme in ("encrypted", "signed")
        for encoded_data in ["x", *(base64.urlsafe_b64encode(d).decode() for d in invalid_data)]
    )
    assert decode_payload(address.shared_key, invalid_text) is None
    assert decode_payload(address.shared_key, invalid_text + text) == "message"
