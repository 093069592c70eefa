"""The last pass over data that is about to be written, which assumes nothing about its fields."""

from functools import cache
from typing import cast

from oop_engine.redaction.redactor import UNMASKABLE_REASON, create_redacted_placeholder
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.values.saved_value import SavedValue


def remove_known_secrets[T](root: T, masker: SecretMasker) -> T:
    """Return `root`, a tree of tuples and dicts, with no known secret in any string or pickle."""
    mask_text = cache(masker.mask_distinctive_secrets)
    contains_secret = cache(masker.contains_known_secret)

    def clean_node(node: object) -> object:
        if type(node) is str:
            return mask_text(node)
        if isinstance(node, SavedValue) and node.data and contains_secret(node.data):
            node = create_redacted_placeholder(node, UNMASKABLE_REASON)
        if isinstance(node, tuple):
            return tuple.__new__(type(node), map(clean_node, node))
        if isinstance(node, list):
            return list(map(clean_node, node))
        if isinstance(node, dict):
            return {clean_node(key): clean_node(value) for key, value in node.items()}
        return node

    return cast("T", clean_node(root)) if masker.known_secrets else root
