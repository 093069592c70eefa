"""Matches the names of secrets, and finds such values in the environment, settings and callers."""

import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from oop_engine import scope
from oop_engine.introspection import is_user_frame

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME_PATTERN = re.compile(
    r"pass(word|wd|phrase)|secret(?!ar|ion|e)|credential"
    r"|(token|authorization|(^|_)(auth|pwd|creds|cookies?|jwt|bearer))$"
    r"|(api|access|auth|refresh)_tokens?(_|$)"
    r"|token_(value|string|prod|production|staging|dev|test|v)$"
    r"|(api|access|private|signing|encryption|auth|account|license|ssh|master|storage|(^|_)app|aws"
    r"|client|subscription|sas)_?keys?(_|$)"
    r"|(^|_)(db|user|admin|root|smtp|mail|ftp|sql|pg|redis|proxy)_?(pass|pw)$"
)
_METADATA_SUFFIX_PATTERN = re.compile(
    r"_(count|len|length|size|type|name|file|path|dir|field|column|col|ttl|expiry|expiration"
    r"|provider|py)$"
)
_SECRET_VARIABLE_PATTERN = re.compile(r"_(KEY|PASS|PAT|PW)$")
_COLUMN_VARIABLE_PATTERN = re.compile(
    r"(^|_)(PARTITION|SORT|PRIMARY|FOREIGN|JOIN|GROUP|MERGE|ROW)_KEY$"
)
_COLUMN_LIST_PATTERN = re.compile(r"[a-z_, ]+|[A-Z_, ]+")
_URL_PASSWORD_PATTERN = re.compile(r"://[^\s/:@]*:(\S+)@")
_FIELD_NAME_PATTERN = re.compile(r"!?[\w-]+")
_PREFILTER_KEYWORDS = (
    "pass",
    "secret",
    "cred",
    "token",
    "auth",
    "pw",
    "cookie",
    "jwt",
    "bearer",
    "key",
)


@lru_cache(maxsize=8192)
def _normalize_name(name: str) -> str:
    """Return `name` in snake case, so that `apiKey` and `API-KEY` are both `api_key`."""
    return "_".join(_WORD_PATTERN.findall(name)).lower() or name


def _is_default_secret_name(normalized_name: str) -> bool:
    is_match = bool(_SECRET_NAME_PATTERN.search(normalized_name))
    return is_match and not _METADATA_SUFFIX_PATTERN.search(normalized_name)


class SecretNameMatcher(NamedTuple):
    """Matches the default secret names and `added_names`, except for `exempt_names`."""

    added_names: frozenset[str] = frozenset()
    exempt_names: frozenset[str] = frozenset()

    @lru_cache(maxsize=8192)  # noqa: B019 (a run has only a few instances)
    def is_secret_name(self, name: str) -> bool:
        normalized_name = _normalize_name(name)
        return normalized_name in self.added_names or (
            _is_default_secret_name(normalized_name) and normalized_name not in self.exempt_names
        )

    def is_secret_variable(self, name: str) -> bool:
        """Return whether the environment variable `name` is a secret; more suffixes match here."""
        if name == "PWD" or _normalize_name(name) in self.exempt_names:
            return False
        return bool(_SECRET_VARIABLE_PATTERN.search(name)) or self.is_secret_name(name)

    @property
    def prefilter_keywords(self) -> list[str]:
        """Lowercase substrings, of which every secret name contains at least one."""
        return [*_PREFILTER_KEYWORDS, *(name.partition("_")[0] for name in self.added_names)]

    def has_candidate_name(self, text: str) -> bool:
        return any(map(text.lower().__contains__, self.prefilter_keywords))


def compile_rules(rules: Iterable[str]) -> tuple[SecretNameMatcher, list[re.Pattern[str]]]:
    """Split the user's `rules` into a matcher for field names and a list of regular expressions."""
    added_names, exempt_names, patterns = set[str](), set[str](), []
    for rule in rules:
        if _FIELD_NAME_PATTERN.fullmatch(rule):
            (exempt_names if rule.startswith("!") else added_names).add(_normalize_name(rule))
            continue
        try:
            patterns.append(re.compile(rule))
        except re.error as error:
            raise ValueError(
                f"rule {rule!r} is neither a field name nor a valid regular expression: {error}"
            ) from None
    return SecretNameMatcher(frozenset(added_names), frozenset(exempt_names)), patterns


def find_environment_secrets(rules: Iterable[str] | None = None) -> set[str]:
    # Bypass any subclass, such as the one with which a worker tracks the variables that are read.
    variables = ((name, os._Environ.__getitem__(os.environ, name)) for name in os.environ)
    return find_setting_secrets(variables, rules)


def find_setting_secrets(
    settings: Iterable[tuple[str, str]], rules: Iterable[str] | None = None
) -> set[str]:
    """Return the secret values in `settings`: environment variables or Spark's configuration."""
    matcher, _ = compile_rules(scope.get_settings().redaction_rules if rules is None else rules)
    secrets = set()
    for name, value in settings:
        is_column = _COLUMN_VARIABLE_PATTERN.search(name) and _COLUMN_LIST_PATTERN.fullmatch(value)
        is_flag = value.lower() in ("true", "false", "none", "null")
        if matcher.is_secret_variable(name) and not (is_column or is_flag):
            secrets.add(value)
        if "@" in value:
            secrets.update(_URL_PASSWORD_PATTERN.findall(value))
    return secrets


def find_caller_secrets() -> set[str]:
    """Return the values of secret-named locals in the user frames of the current call stack."""
    matcher, _ = compile_rules(scope.get_settings().redaction_rules)
    secrets = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if is_user_frame(frame):
            for name in filter(matcher.is_secret_name, code.co_varnames + code.co_cellvars):
                value = frame.f_locals.get(name)
                if type(value) is str and not _is_false_positive(name, value):
                    secrets.add(value)
        frame = frame.f_back
    return secrets


def _is_false_positive(name: str, value: str) -> bool:
    """Return whether `value` is a lexical `token`, or a `pwd` that is a directory."""
    return (name == "token" and len(value) < 16) or (name == "pwd" and os.path.isabs(value))
