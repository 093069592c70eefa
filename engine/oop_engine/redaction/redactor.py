"""Removes secrets from the pickles of saved values, and therefore from their reprs."""

import io
import pickle
from collections.abc import Callable, Iterable

from oop_engine import scope
from oop_engine.redaction import MASK, RedactionConfig
from oop_engine.redaction.object_scanner import (
    RedactingPickler,
    is_secret_candidate,
    register_nested_secrets,
)
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.redaction.secret_names import find_environment_secrets
from oop_engine.text_format import escape_text, truncate_text
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import (
    MAX_RECORD_BYTES,
    SavedValue,
    get_error_message,
    get_type_name,
    restore_value,
    save_value,
)
from oop_engine.values.value_repr import format_repr

MAX_TEXT_LENGTH = 1000
HIDDEN_TEXT = "<hidden>"
UNMASKABLE_REASON = "it contains a secret that cannot be masked"
_SCAN_LENGTH_FACTOR = 20
"""Text is scanned up to this multiple of its displayed length, since masking shortens it."""


class Redactor:
    """Masks the secrets in text and saved values, or hides both if `config` says so."""

    def __init__(self, config: RedactionConfig) -> None:
        self.config = config
        self.masker = SecretMasker(config.rules, config.secrets)
        self.should_hide_records = config.should_hide_records
        self.code_lines: dict[str, set[int]] = {}
        """For each of the user's files, the first line of each function in the values so far."""
        self._cache: dict[SavedValue, tuple[int, SavedValue]] = {}
        """For each value, the masker's revision when it was redacted, and the result."""
        self._used_values: set[SavedValue] = set()

    def repeat_until_stable[T](self, redact: Callable[[], T]) -> T:
        """Return the result of the first call of `redact` that discovers no new secret.

        A secret that is discovered in one value may occur in those that were redacted before it.
        """
        while True:
            revision = self.masker.revision
            result = redact()
            if self.masker.revision == revision:
                return result

    def evict_unused_values(self) -> None:
        """Remove from the cache each value that was not redacted since the previous call."""
        self._cache = {value: self._cache[value] for value in self._used_values}
        self._used_values = set()

    def redact_text(self, text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
        """Mask `text`, then truncate it to `max_length`, so that no partial secret remains."""
        if self.should_hide_records:
            return HIDDEN_TEXT if text else ""
        return truncate_text(
            self.masker.mask_text(text[: max_length * _SCAN_LENGTH_FACTOR]), max_length
        )

    def register_error_secrets(self, errors: Iterable[BaseException]) -> None:
        """Register the secrets in the messages of `errors`.

        A traceback is redacted as source code, where secrets outside literals are not detected.
        """
        for error in errors:
            self.masker.mask_text(get_error_message(error))

    def redact_output(self, text: str) -> str:
        """Redact `text` that the job printed, without truncating it."""
        return HIDDEN_TEXT if self.should_hide_records else self.masker.mask_text(text)

    def redact_source(self, text: str) -> str:
        return self.masker.mask_text(text, is_source=True)

    def redact_record(
        self, serialized_record: object, max_bytes: int = MAX_RECORD_BYTES
    ) -> SavedValue:
        """Redact a `serialized_record`. One larger than `max_bytes` becomes a placeholder."""
        if isinstance(serialized_record, SavedValue):
            return self.redact_value(serialized_record)
        if (
            type(serialized_record) is str
            and len(serialized_record) < MAX_TEXT_LENGTH
            and not self.should_hide_records
        ):
            masked = self.masker.mask_text(serialized_record)
            text = format_repr(masked, MAX_TEXT_LENGTH)
            return SavedValue(
                "str", pickle.dumps(masked), text, is_redacted=masked != serialized_record
            )
        if not isinstance(serialized_record, tuple):
            return self.redact_value(save_value(serialized_record, max_bytes))
        record = restore_value(SavedValue("record", serialized_record[0]))
        if len(serialized_record[0]) > max_bytes:
            return self.redact_value(save_value(record, max_bytes))
        return self.redact_value(SavedValue(get_type_name(type(record)), serialized_record[0]))

    def redact_value(self, value: SavedValue, name: str = "") -> SavedValue:
        """Return `value` with its secrets masked and `text` set. `name` is its variable's name."""
        if self.should_hide_records:
            return SavedValue(
                value.type_name, None, HIDDEN_TEXT, "records are hidden", is_redacted=True
            )
        if self.masker.is_secret_name(name) and is_secret_candidate(obj := restore_value(value)):
            register_nested_secrets(self.masker, obj)
            return SavedValue(value.type_name, pickle.dumps(MASK), repr(MASK), is_redacted=True)
        if self._cache.get(value, (-1,))[0] != self.masker.revision:
            result = self.repeat_until_stable(lambda: self._redact_pickle(value))
            self._cache[value] = (self.masker.revision, result)
        self._used_values.add(value)
        return self._cache[value][1]

    def _redact_pickle(self, value: SavedValue) -> SavedValue:
        obj = restore_value(value)
        if isinstance(obj, Placeholder):
            text, reason = self.redact_text(repr(obj)), self.redact_text(obj._description.reason)
            return SavedValue(value.type_name, None, text, reason)
        file = io.BytesIO()
        pickler = RedactingPickler(file, self.masker)
        try:
            pickler.dump(obj)
        except Exception:
            return create_redacted_placeholder(value, "it could not be searched for secrets")
        for path, lines in pickler.code_lines.items():
            self.code_lines.setdefault(path, set()).update(lines)
        result = SavedValue(
            value.type_name, file.getvalue(), is_redacted=value.is_redacted or pickler.has_redacted
        )
        if self.masker.contains_known_secret(file.getvalue()):
            return create_redacted_placeholder(value, UNMASKABLE_REASON)
        redacted_object = restore_value(result) if pickler.has_redacted else obj
        text = format_repr(redacted_object, MAX_TEXT_LENGTH * _SCAN_LENGTH_FACTOR)
        return result._replace(text=self.redact_text(text))


def create_redacted_placeholder(value: SavedValue, reason: str) -> SavedValue:
    return SavedValue(
        value.type_name, None, repr(Placeholder(value.type_name, reason)), reason, is_redacted=True
    )


def create_redactor(config: RedactionConfig | None = None) -> Redactor:
    """Return a redactor for the active settings, the environment's secrets and `config`."""
    config, settings = config or RedactionConfig(), scope.get_settings()
    rules = config.rules.union(settings.redaction_rules)
    secrets = config.secrets | find_environment_secrets(rules)
    should_hide_records = settings.should_hide_records or config.should_hide_records
    return Redactor(RedactionConfig(secrets, rules, should_hide_records))


def create_redactor_for_values(values: Iterable[object]) -> Redactor:
    """Return a redactor that has registered the secrets in all of `values`.

    A secret that is named in one value may occur without its name in another.
    """
    redactor = create_redactor()
    for value in values:
        save_redacted_value(redactor, value)
    return redactor


def save_redacted_value(redactor: Redactor, value: object) -> SavedValue:
    return redactor.redact_value(save_value(value, MAX_RECORD_BYTES))


def format_redacted_line(redactor: Redactor, value: object) -> str:
    text = save_redacted_value(redactor, value).text
    return escape_text(truncate_text(text.replace("\n", " ")))
