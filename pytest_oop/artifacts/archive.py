"""The `.oop` format: a zip of `manifest.json` and one pickle for each distinct value."""

import io
import json
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable
from typing import IO

from oop_engine.driver.manifest import Manifest
from oop_engine.errors import OopError
from oop_engine.values.saved_value import SavedValue, StoredPickle
from pytest_oop.artifacts.manifest_keys import MANIFEST_CODEC
from pytest_oop.artifacts.manifest_validation import validate_manifest
from pytest_oop.artifacts.migrations import migrate_manifest

FORMAT_VERSION = 2
MANIFEST_FILENAME = "manifest.json"

MAX_MANIFEST_BYTES = 64 << 20
MAX_TOTAL_BYTES = 512 << 20
"""The limit on the uncompressed size of all zip entries."""
MAX_VALUES = 200_000
MAX_JSON_DEPTH = 32
"""The limit on the nesting depth of the manifest's JSON."""

_MAX_INDEX_BYTES = 80 * MAX_VALUES
_JSON_STRING = re.compile(rb'"[^"]*+"')
_BRACKET_TRANSLATION = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b"[]{}"))


class BadArtifact(OopError):
    """The file is not an artifact that this version can read."""

    __module__ = "pytest_oop"


class ArtifactTooLargeError(Exception):
    """The manifest exceeds a size limit that `read_artifact` enforces."""


def encode_manifest(
    manifest: Manifest, store_bytes: Callable[[bytes], str] = lambda data: ""
) -> str:
    """Return `manifest` as ASCII JSON, so that any channel can carry even a lone surrogate."""
    fields = {"format": FORMAT_VERSION, **MANIFEST_CODEC.encode(manifest, store_bytes)}
    return json.dumps(fields, separators=(",", ":"))


def decode_manifest(text: str, load_bytes: Callable[[str], bytes] = lambda name: b"") -> Manifest:
    fields = json.loads(text)
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("its manifest has no format version")
    if version > FORMAT_VERSION:
        raise BadArtifact(
            f"it has format {version}, and this pytest-oop reads up to {FORMAT_VERSION}: "
            "upgrade pytest-oop"
        )
    manifest = MANIFEST_CODEC.decode(Manifest, migrate_manifest(fields), load_bytes)
    validate_manifest(manifest)
    return manifest


def write_artifact(file: IO[bytes], manifest: Manifest, comment: bytes = b"") -> None:
    entry_names: dict[bytes, str] = {}
    text = encode_manifest(
        manifest, lambda data: entry_names.setdefault(data, f"values/{len(entry_names)}.pickle")
    )
    size = len(text) + sum(map(len, entry_names))
    if len(text) > MAX_MANIFEST_BYTES or size > MAX_TOTAL_BYTES or len(entry_names) > MAX_VALUES:
        raise ArtifactTooLargeError
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = comment
        for data, name in [(text.encode(), MANIFEST_FILENAME), *entry_names.items()]:
            compression = zipfile.ZIP_DEFLATED if len(data) > 256 else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name), data, compression, compresslevel=3)


def read_artifact(path: str | os.PathLike[str], with_pickles: bool = False) -> Manifest:
    """Read the manifest at `path` without unpickling. Pickles are empty unless `with_pickles`."""
    name = os.fspath(path)
    try:
        file_stat = os.stat(path)
        if not stat.S_ISREG(file_stat.st_mode):
            raise BadArtifact(f"it is {'a directory' if os.path.isdir(path) else 'not a file'}")
        if file_stat.st_size > MAX_TOTAL_BYTES:
            raise BadArtifact(f"it is over the limit of {MAX_TOTAL_BYTES >> 20} MiB")
        with _IndexLimitedReader(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            file.is_indexed = True
            return _read_manifest(archive, with_pickles)
    except BadArtifact as error:
        raise BadArtifact(f"cannot open {name}: {error}") from None
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise BadArtifact(f"cannot open {name}: {error.strerror}") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        ArithmeticError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise BadArtifact(f"{name} is damaged, or is not an artifact: {error}") from None


class _IndexLimitedReader(io.BufferedReader):
    """Rejects the read of an oversized zip index, which `zipfile` would take minutes to parse."""

    is_indexed = False

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.is_indexed and (size or 0) > _MAX_INDEX_BYTES:
            raise BadArtifact(f"its index is over the limit of {MAX_VALUES:,} values")
        return super().read(size)


def _check_json_depth(text: bytes) -> None:
    """Raise `BadArtifact` if `text` is nested deeper than `MAX_JSON_DEPTH`.

    The JSON parser's own limit depends on the Python version and the stack size.
    """
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = _JSON_STRING.sub(b"", unescaped).translate(*_BRACKET_TRANSLATION)
    for _ in range(MAX_JSON_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # Removes the innermost level.
    if b"[]" in brackets or brackets.count(b"[") > MAX_JSON_DEPTH:
        raise BadArtifact(f"its manifest is nested over the limit of {MAX_JSON_DEPTH} levels")


def _read_manifest(archive: zipfile.ZipFile, with_pickles: bool) -> Manifest:
    entries = archive.infolist()
    if MANIFEST_FILENAME not in archive.NameToInfo:
        if any(entry.filename.endswith(".oop") for entry in entries):
            raise BadArtifact("it is a zip of artifacts: unpack it first")
        raise ValueError(f"it contains no {MANIFEST_FILENAME}")
    if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
        raise ValueError("it uses an unknown compression")
    if archive.getinfo(MANIFEST_FILENAME).file_size > MAX_MANIFEST_BYTES:
        raise BadArtifact(f"its manifest is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
    if sum(entry.file_size for entry in entries) > MAX_TOTAL_BYTES:
        raise BadArtifact(f"unpacked, it is over the limit of {MAX_TOTAL_BYTES >> 20} MiB")
    entry_cache: dict[str, bytes] = {}

    def load(value: SavedValue, notes: list[str]) -> object:
        from pytest_oop.artifacts.value_loader import load_value

        return load_value(manifest, value, notes)

    def read_entry(name: str) -> bytes:
        if name not in entry_cache:
            with archive.open(name) as entry:  # Bound the read: the declared size may be false.
                data = StoredPickle(entry.read(archive.getinfo(name).file_size + 1))
                entry_cache[name] = data
                data.load = load
        return entry_cache[name]

    _check_json_depth(read_entry(MANIFEST_FILENAME))
    text = read_entry(MANIFEST_FILENAME).decode("utf-8-sig")
    manifest = decode_manifest(text, read_entry) if with_pickles else decode_manifest(text)
    return manifest
