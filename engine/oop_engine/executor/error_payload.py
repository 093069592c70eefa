"""Embeds a task's failure in Spark's error text, for a task that cannot reach the driver.

The payload is encrypted because Spark logs that text, and authenticated because a record could
inject any text into it. Without `cryptography` it is only signed, and so contains no user data.
"""

import base64
import hmac
import os
import pickle
import re
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.capture.snapshot import SavedException, SavedOperator, Snapshot
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.capture.task_messages import FailureBatch
from oop_engine.executor.rpc_messages import DriverAddress, RegisterTask
from oop_engine.shared_key import SharedKey
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.record_serializer import RecordSerializer
from oop_engine.values.saved_value import SavedValue

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

PAYLOAD_PATTERN = re.compile(r"<oop-payload (encrypted|signed) ([\w=-]+)>")
MISSING_CRYPTOGRAPHY_NOTE = (
    "The executor cannot reach the driver, and sent no record, message or variables.\n"
    "To get them, run `pip install cryptography` on the driver and on the executors."
)
_OMISSION_REASON = "it could not be encrypted"
_NONCE_BYTES = 12
_SIGNATURE_BYTES = 32


class UnsentFailures(NamedTuple):
    """The failures of a task that has no connection to the driver."""

    registration: RegisterTask
    batches: list[FailureBatch]


type ErrorPayload = UnsentFailures | str
"""A string is the message of an `OopError`, and must contain no user data."""


def encode_payload(address: DriverAddress, payload: ErrorPayload) -> str:
    """Return `payload` as text: encrypted if both sides can, or else signed, without user data."""
    key = address.shared_key
    if address.can_decrypt and (cipher := _create_cipher(key)):
        nonce = os.urandom(_NONCE_BYTES)
        scheme, data = "encrypted", nonce + cipher.encrypt(nonce, _serialize_payload(payload), None)
    else:
        if isinstance(payload, UnsentFailures):
            payload = payload._replace(batches=list(map(_strip_batch, payload.batches)))
        body = _serialize_payload(payload)
        scheme, data = "signed", _compute_signature(key, body) + body
    return f"<oop-payload {scheme} {base64.urlsafe_b64encode(data).decode()}>"


def decode_payload(key: SharedKey, text: str) -> ErrorPayload | None:
    """Return the first payload in `text` that `key` authenticates, or None."""
    for scheme, encoded_data in PAYLOAD_PATTERN.findall(text):
        authenticate = _decrypt_data if scheme == "encrypted" else _verify_signature
        with suppress(ValueError):  # Invalid Base64, or a truncated nonce.
            if body := authenticate(key, base64.urlsafe_b64decode(encoded_data)):
                payload: ErrorPayload = pickle.loads(zlib.decompress(body))
                return payload
    return None


def _serialize_payload(payload: ErrorPayload) -> bytes:
    return zlib.compress(pickle.dumps(payload))


def _create_cipher(key: SharedKey) -> AESGCM | None:
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError:
        return None
    return AESGCM(key.derive_key(b"payload encryption"))


def _decrypt_data(key: SharedKey, data: bytes) -> bytes | None:
    if cipher := _create_cipher(key):
        from cryptography.exceptions import InvalidTag

        with suppress(InvalidTag):
            return cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
    return None


def _compute_signature(key: SharedKey, body: bytes) -> bytes:
    return hmac.digest(key.derive_key(b"payload signature"), body, "sha256")


def _verify_signature(key: SharedKey, data: bytes) -> bytes | None:
    signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
    return body if hmac.compare_digest(signature, _compute_signature(key, body)) else None


def _strip_batch(batch: FailureBatch) -> FailureBatch:
    """Return only the error type, code locations and origins of `batch`.

    This and `_strip_snapshot` name the fields to keep, so that a new field is omitted by default.
    """
    record = RecordSerializer().serialize_record(Placeholder("record", _OMISSION_REASON))
    row_count = len(batch.positions)
    return FailureBatch(
        group_key=batch.group_key,
        partition=batch.partition,
        positions=batch.positions,
        source=batch.source,
        offsets=batch.offsets,
        packed_records=RecordSerializer.pack_records([record] * row_count, [""] * row_count),
        snapshots={
            position: _strip_snapshot(snapshot) for position, snapshot in batch.snapshots.items()
        },
        may_be_mutated=False,
    )


def _strip_snapshot(snapshot: Snapshot) -> Snapshot:
    omitted_value = SavedValue("value", None, placeholder_reason=_OMISSION_REASON)
    error = snapshot.errors[0]
    notes = (MISSING_CRYPTOGRAPHY_NOTE,)
    return Snapshot(
        errors=(
            SavedException(error.type_name, error.builtin_base_name, "", notes, omitted_value),
        ),
        record=omitted_value,
        window=omitted_value,
        focus_index=None,
        stack=tuple(
            SavedFrame(frame.location, first_line=frame.first_line, is_library=frame.is_library)
            for frame in snapshot.stack
        ),
        chain=tuple(
            SavedOperator(
                kind=operator.kind,
                name=operator.name,
                id=operator.id,
                call_site=operator.call_site,
                is_builtin=operator.is_builtin,
                function=omitted_value,
                parameter=omitted_value,
            )
            for operator in snapshot.chain
        ),
        failing_index=snapshot.failing_index,
        partition=snapshot.partition,
        sources=dict.fromkeys(snapshot.sources, ""),  # The driver reads its own copies.
    )
