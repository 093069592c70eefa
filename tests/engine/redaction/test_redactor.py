"""No secret remains in the pickle or the repr of a redacted value, and the rest is kept."""

import base64
import collections
import dataclasses
import datetime
import json
import pickle
import re
import types
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oop_engine.redaction import MASK, RedactionConfig
from oop_engine.redaction.leak_check import remove_known_secrets
from oop_engine.redaction.redactor import Redactor, save_redacted_value
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.values.saved_value import SavedValue, restore_value

Login = collections.namedtuple("Login", "user password")


@dataclasses.dataclass(slots=True)
class Box:
    content: object


def redact_value(value, known_secrets=()):
    return save_redacted_value(Redactor(RedactionConfig(frozenset(known_secrets))), value)


def contains_text(saved, text):
    return text in saved.text or text.encode() in (saved.data or b"").replace(b"\0", b"")


LABELED_SECRETS = [
    lambda secret: {"password": secret},
    lambda secret: Login("ada", secret),
    lambda secret: types.SimpleNamespace(api_key=secret.encode()),
    lambda secret: [("Authorization", secret)],
    lambda secret: json.dumps({"value": secret, "name": "DB_PASSWORD"}),
    lambda secret: ElementTree.fromstring(f"<login><password>{secret}</password></login>"),
    lambda secret: t"token={secret}",
    lambda secret: t"postgres://ada:{secret}@db",
    lambda password: t"{password!r:>20}",
    lambda secret: np.array([f"postgres://ada:{secret}@db"]),
    lambda secret: np.array([(f"token={secret}", 1)], [("query", "U40"), ("age", "i4")]),
    lambda secret: pa.array([{"password": secret}]),
    lambda secret: pa.array([[("token", secret)]], pa.map_(pa.string(), pa.string())),
    lambda secret: pa.chunked_array([["a", f"token={secret}", "b"]]),
    lambda secret: pa.table({"password": [secret]}),
    lambda secret: pd.Index([secret], name="password"),
    lambda secret: pd.Series([secret], ["password"]),
    lambda secret: pd.DataFrame({("db", "password"): [secret]}),
]
UNLABELED_COPIES = [
    lambda secret: f"rejected {secret}",
    lambda secret: f"a\t{secret}".encode(),
    lambda secret: {secret: 1},
    lambda secret: ValueError(secret),
    lambda secret: t"{secret + ''}",
    lambda secret: np.array(["a", secret]),
    lambda secret: np.array([b"a", secret.encode()]),
    lambda secret: np.array(["a", secret], np.dtypes.StringDType()),
    lambda secret: pa.array(["a", secret, "b"]),
    lambda secret: pa.array(["a", secret, "b"])[:1],
    lambda secret: pa.array(["a", secret, "b"]).dictionary_encode(),
    lambda secret: pa.record_batch({"words": [["a", secret, "b"]]}),
    lambda secret: pd.Series(["a", secret, "b"]),
    lambda secret: pd.Series(["a", secret, "b"]).iloc[:1],
    lambda secret: pd.Series(["a", secret, "b"], dtype="category"),
    lambda secret: pd.DataFrame({secret: [1, 2]}, ["a", secret]),
]
WRAPPERS = [
    Box,
    lambda value: [1, value],
    lambda value: {"item": value},
    lambda value: collections.deque([value]),
    lambda value: lambda: value,
    lambda value: t"{value}",
]


@st.composite
def wrapped_builders(draw, builders):
    build, wrappers = (
        draw(st.sampled_from(builders)),
        draw(st.lists(st.sampled_from(WRAPPERS), max_size=3)),
    )

    def build_wrapped(secret):
        value = build(secret)
        for wrap in wrappers:
            value = wrap(value)
        return value

    return build_wrapped


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.text("ABCxyz0189", min_size=3, max_size=20).map("Zq7{}".format),
    wrapped_builders(LABELED_SECRETS),
    wrapped_builders(UNLABELED_COPIES),
)
def test_planted_secret_is_removed_from_generated_value(secret, build_labeled, build_copy):
    saved = redact_value(["visible", build_copy(secret), build_labeled(secret)])

    assert not contains_text(saved, secret)
    assert restore_value(saved)[0] == "visible"


def test_secret_in_index_leaves_series_readable():
    saved = redact_value(pd.Series([1, 2], ["ada", "Zq7x9KwLm3"]), ["Zq7x9KwLm3"])
    assert restore_value(saved).to_dict() == {"ada": 1, MASK: 2}


def test_arrow_table_without_secret_is_unchanged():
    table = pa.table({"word": ["token=", "abcd", None], "tags": [["a"], [], None], "n": [1, 2, 3]})
    saved = redact_value(table)
    assert not saved.is_redacted and restore_value(saved) == table


def test_known_number_is_masked_without_its_name():
    assert restore_value(redact_value([{"password": 918273}, 918273, 918274]))[1:] == [MASK, 918274]


@pytest.mark.parametrize("word", ["default", "content", "datetime", "year", "redaction"])
def test_secret_that_equals_identifier_leaves_code_loadable(word):
    def get_year(box):
        return max([], default=box.content.year)

    saved = redact_value([get_year, Box(datetime.date(2024, 1, 1)), {"password": word}], [word])

    function, box, login = restore_value(saved)
    assert (function(box), login) == (2024, {"password": MASK})
    assert not re.search(rf"\b{word}\b", saved.text)


def test_distinctive_secret_is_not_kept_as_attribute_name():
    saved = redact_value(types.SimpleNamespace(Zq7x9KwLm3=1), ["Zq7x9KwLm3"])
    assert not contains_text(saved, "Zq7x9KwLm3")


def test_folded_constant_is_masked_in_code():
    def connect():
        password = "Zq7" + "x9K" + "wLm"
        return password

    assert not contains_text(redact_value(connect), connect())


@pytest.mark.parametrize("prefix", ["", "a", "me"])
def test_base64_of_known_secret_is_masked(prefix):
    encoded = base64.b64encode(f"{prefix}Zq7x9KwLm3".encode()).decode()
    before, mask, after = (
        SecretMasker(known_secrets=["Zq7x9KwLm3"]).mask_text(encoded).partition(MASK)
    )
    assert mask and len(before) <= len(prefix) + 1 and len(after.rstrip("=")) <= 1


def test_short_secret_is_masked_after_escape_sequence():
    assert SecretMasker(known_secrets=["Zq7x"]).mask_text(r"'a\tZq7x'") == rf"'a\t{MASK}'"


@pytest.mark.parametrize("quote", [str, json.dumps, lambda text: text.replace('"', '""')])
@pytest.mark.parametrize("keys", ["name type value", "value type name"])
def test_only_value_of_secret_setting_is_masked(quote, keys):
    def encode_settings(password):
        rows = [("HOST", "db-host"), ("DB_PASSWORD", password), ("PORT", "5432")]
        settings = [{"name": name, "type": "text", "value": value} for name, value in rows]
        return quote(json.dumps([{key: row[key] for key in keys.split()} for row in settings]))

    assert SecretMasker().mask_text(encode_settings("opaque")) == encode_settings(MASK)


@pytest.mark.parametrize("text", ["test_a.py::TestToken::test_refresh", "test_secret.py:1234 ok"])
def test_test_location_is_not_masked(text):
    assert SecretMasker().mask_text(text) == text


def test_last_check_cleans_any_field_but_keeps_plain_names():
    masker = SecretMasker(known_secrets=["Zq7x9KwLm3", "postgres"])
    tree = {
        "/postgres/Zq7x9KwLm3.py": (
            Login("a Zq7x9KwLm3", 1),
            SavedValue("str", pickle.dumps("Zq7x9KwLm3")),
        )
    }

    ((path, (login, saved)),) = remove_known_secrets(tree, masker).items()

    assert (path, login.user) == (f"/postgres/{MASK}.py", f"a {MASK}")
    assert saved.data is None and saved.is_redacted
