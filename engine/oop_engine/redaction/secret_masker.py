"""Masks the secrets in text, and registers each one that it finds.

A secret that is found once, for example under the name `password`, is then masked wherever else it
occurs: in a header that was built from it, or in an exception's message.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from oop_engine.redaction import MASK
from oop_engine.redaction.field_layout import FieldLayout
from oop_engine.redaction.secret_names import compile_rules
from oop_engine.redaction.source_scanner import find_source_secrets
from oop_engine.redaction.text_scanner import (
    FORMAT_PREFILTER_PATTERN,
    NON_SECRET_VALUES,
    Span,
    find_text_secrets,
)

MIN_SECRET_LENGTH = 4
"""A shorter secret is masked only next to its name, since it would match unrelated text."""
MIN_SUBSTRING_LENGTH = 8
"""Away from its name, a shorter secret is masked only as a whole word."""
_MAX_LINEAR_SCAN_VARIANTS = 500
_MAX_PREFILTER_VARIANTS = 100
_MAX_PREFILTER_LENGTH = 200
_PLAIN_NAME_PATTERN = re.compile(r"[A-Za-z_.-]+")
_ESCAPE_END_PATTERN = re.compile(r"(?:\\(?:[nrt]|x\w\w)|%\w\w|\x1b\[[\d;]*m)\Z")


class SecretMasker:
    """Masks the secrets that `rules`, the built-in patterns and `known_secrets` identify."""

    def __init__(self, rules: Iterable[str] = (), known_secrets: Iterable[str] = ()) -> None:
        self._name_matcher, self._patterns = compile_rules(rules)
        self.known_secrets: set[str] = set()
        self._identifiers: set[str] = set()
        """The names in pickled code that contain a secret, such as a module named `postgres`."""
        self._variants: set[str] = set()
        self._lengths_by_prefix: dict[str, set[int]] = {}
        """The lengths of `_variants`, keyed by their first `MIN_SECRET_LENGTH` characters."""
        self._layouts: set[FieldLayout] = set()
        for secret in known_secrets:
            self.register_secret(secret)

    @property
    def revision(self) -> int:
        """A number that increases whenever `mask_text` starts to mask more."""
        return len(self.known_secrets) + len(self._layouts)

    def register_layout(self, layout: FieldLayout) -> None:
        """Mask the secret field of every line that has `layout` from now on."""
        if layout not in self._layouts:
            self._layouts.add(layout)
            vars(self).pop("_prefilter", None)

    def is_secret_name(self, name: object) -> bool:
        if isinstance(name, bytes):
            name = name.decode("latin-1")
        if not isinstance(name, str) or len(name) > 80:
            return False
        return self._name_matcher.is_secret_name(name)

    def has_candidate_name(self, text: str) -> bool:
        return self._name_matcher.has_candidate_name(text)

    def register_secret(self, secret: str) -> None:
        """Mask `secret` and its escaped variants from now on, unless it is too short or generic."""
        if len(secret) < MIN_SECRET_LENGTH or secret in self.known_secrets or MASK in secret:
            return
        if secret in MASK or secret.lower() in ("password", "secret", "token", *NON_SECRET_VALUES):
            return
        if os.path.isabs(secret) and os.path.isdir(secret):  # Such as the value of `pwd`.
            return
        import json
        from urllib.parse import quote, unquote

        self.known_secrets.add(secret)
        vars(self).pop("_prefilter", None)
        utf8 = secret.encode(errors="replace")
        for variant in {
            secret,
            repr(secret)[1:-1],
            json.dumps(secret)[1:-1],
            quote(utf8, safe=""),
            unquote(secret),
            utf8.decode("latin-1"),
            *_iter_base64_variants(utf8),
        }:
            self._variants.add(variant)
            self._lengths_by_prefix.setdefault(variant[:MIN_SECRET_LENGTH], set()).add(len(variant))

    def mask_text(self, text: str, is_source: bool = False) -> str:
        """Return `text` with each secret replaced by `MASK`.

        If `is_source`, secrets are detected only in literals and comments, and line numbers are
        preserved.
        """
        if (
            len(text) < _MAX_PREFILTER_LENGTH
            and not is_source
            and self._prefilter
            and not self._prefilter(text.lower())
        ):
            return text
        spans = self.find_secret_spans(text, is_source)
        for start, end in spans:
            self.register_secret(text[start:end])
        spans += self._find_known_spans(text)
        spans += self._find_truncated_spans(text) if is_source else ()
        for layout in self._layouts:
            spans += layout.find_spans(text, is_source)
        return _mask_spans(text, spans, should_keep_lines=is_source)

    def mask_bytes(self, data: bytes) -> bytes:
        return self.mask_text(data.decode("latin-1")).encode("latin-1")

    def mask_distinctive_secrets(self, text: str) -> str:
        """Mask the known secrets that cannot also be a word, an identifier or a directory name."""
        spans = [
            (start, end)
            for start, end in self._find_occurrences(text)
            if end - start >= MIN_SUBSTRING_LENGTH
            and not _PLAIN_NAME_PATTERN.fullmatch(text, start, end)
        ]
        return _mask_spans(text, spans, should_keep_lines=False)

    def exempt_identifiers(self, names: Iterable[object]) -> set[str]:
        """Return those of `names` whose only secrets are common words, and allow them in pickles.

        A pickle would not load if its module `postgres` or its attribute `default` were masked.
        """
        identifiers = {
            name
            for name in names
            if type(name) is str
            and any(self._find_known_spans(name))
            and self.mask_distinctive_secrets(name) == name
        }
        self._identifiers |= identifiers
        return identifiers

    @cached_property
    def _prefilter(self) -> Callable[[str], object] | None:
        """One regex search that rules out most short texts; a wide record has thousands of them."""
        if self._patterns or len(self._variants) > _MAX_PREFILTER_VARIANTS:
            return None
        # Cut each prefix before any non-ASCII character, whose lowercase can depend on context.
        prefixes = (
            re.split("[^ -~]", variant[:MIN_SUBSTRING_LENGTH])[0] for variant in self._variants
        )
        delimiters = (layout.delimiter for layout in self._layouts)
        keywords = self._name_matcher.prefilter_keywords
        words = map(re.escape, {*keywords, *delimiters, *map(str.lower, prefixes)})
        return re.compile("|".join([FORMAT_PREFILTER_PATTERN.pattern.lower(), *words])).search

    def find_secret_spans(self, text: str, is_source: bool = False) -> list[Span]:
        """Return the spans that the rules match in `text`, without registering them."""
        matches = (match for pattern in self._patterns for match in pattern.finditer(text))
        find_spans = find_source_secrets if is_source else find_text_secrets
        return [match.span() for match in matches if match[0]] + find_spans(
            text, self._name_matcher
        )

    def _find_known_spans(self, text: str) -> Iterator[Span]:
        for start, end in self._find_occurrences(text):
            follows_escape = _ESCAPE_END_PATTERN.search(text, max(start - 16, 0), start)
            previous_character = "" if follows_escape else text[start - 1 : start]
            adjacent_characters = previous_character + text[end : end + 1]
            if end - start >= MIN_SUBSTRING_LENGTH or not re.search(r"\w", adjacent_characters):
                yield start, end

    def _find_truncated_spans(self, text: str) -> Iterator[Span]:
        """Yield the spans of a secret's prefix before, or suffix after, pytest's `...`."""
        for ellipsis in re.finditer(r"(?<=\S)\.\.\.", text) if self._variants else ():
            start, end = ellipsis.span()
            before = text[start - MIN_SECRET_LENGTH : start]
            after = text[end : end + MIN_SECRET_LENGTH]
            for variant in self._variants if start >= MIN_SECRET_LENGTH else ():
                prefix_length = variant.rfind(before) + len(before)
                if before in variant and text.endswith(variant[:prefix_length], 0, start):
                    yield start - prefix_length, start
                suffix = variant[variant.find(after) :]
                if len(suffix) >= MIN_SECRET_LENGTH and text.startswith(suffix, end):
                    yield end, end + len(suffix)

    def _find_occurrences(self, text: str) -> Iterator[Span]:
        # Each record may have its own secret, so there can be thousands of variants.
        if len(self._variants) > min(len(text), _MAX_LINEAR_SCAN_VARIANTS):
            for start in range(len(text)):
                prefix = text[start : start + MIN_SECRET_LENGTH]
                for length in self._lengths_by_prefix.get(prefix, ()):
                    if (candidate := text[start : start + length]) in self._variants:
                        yield start, start + len(candidate)
            return
        for variant in self._variants:
            start = text.find(variant)
            while start >= 0:
                yield start, start + len(variant)
                start = text.find(variant, start + len(variant))

    def contains_known_secret(self, data: bytes) -> bool:
        """Return whether a known secret remains in `data`, as in the buffer of an array."""
        text = data.replace(b"\0", b"").decode("latin-1")
        for identifier in self._identifiers:
            text = text.replace(identifier, "")
        return any(
            end - start >= MIN_SUBSTRING_LENGTH for start, end in self._find_known_spans(text)
        )


def _iter_base64_variants(secret: bytes) -> Iterator[str]:
    """Yield the Base64 characters that depend only on `secret`, for each of its alignments."""
    import base64

    for offset in range(3) if len(secret) >= MIN_SUBSTRING_LENGTH else ():
        start, end = (offset * 4 + 2) // 3, (offset + len(secret)) * 4 // 3
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + secret)[start:end].decode()


def _mask_spans(text: str, spans: list[Span], should_keep_lines: bool) -> str:
    if not spans:
        return text
    chunks, copied_end = [], 0
    for start, end in sorted(spans):
        if start >= copied_end:
            chunks += [text[copied_end:start], MASK]
        if should_keep_lines:
            chunks.append("\n" * text.count("\n", max(start, copied_end), end))
        copied_end = max(copied_end, end)
    return "".join([*chunks, text[copied_end:]])
