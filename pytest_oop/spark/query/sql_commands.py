"""Recognizes the SQL statements that store rows, from their keywords."""

import re

_LEADING_COMMENTS_PATTERN = re.compile(r"\A(?:\s*(?:--[^\n]*|/\*.*?\*/))+", re.S)
_COMMENT_OR_QUOTE_PATTERN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`""", re.S
)
_WRITE_PATTERN = re.compile(
    r"\b(insert\s+(?:into|overwrite)|merge\s+into)\b(?:\s+table\b)?+"
    r"(?=.*\b(?:select|from|using|table)\b)"
    r"|^\s*(from\b.*\binsert|update|delete\s+from|cache\s+(?:lazy\s+)?table|execute\s+immediate"
    r"|(?:create|replace)\b[\w\s]*?\btable\b(?=.*\b(?:select|from|table)\b))",
    re.I | re.S,
)


def find_write_keyword(text: str) -> str | None:
    """Return the first keyword of the statement `text` if that stores the result of a query."""
    write_match = _WRITE_PATTERN.search(_remove_comments_and_quotes(text))
    return write_match[0].split()[0].upper() if write_match else None


def find_source_query(text: str) -> str | None:
    """Return the query whose result the statement `text` stores, as `INSERT` does, if any.

    Spaces replace the text before it, so that positions stay the same.
    """
    from sqlglot import TokenType, tokenize

    depth = 0
    for token in tokenize(text, "spark") if find_write_keyword(text) else ():
        depth += {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}.get(token.token_type, 0)
        if not depth and token.token_type in (TokenType.SELECT, TokenType.WITH):
            head, query = text[: token.start], text[token.start :]
            return None if find_write_keyword(query) else re.sub(r"\S", " ", head) + query
    return None


def find_cached_table(text: str) -> str | None:
    """Return the table that the statement `text` caches: "" if it is unknown, or None if none."""
    if not re.match(r"\s*cache\b", _remove_comments_and_quotes(text), re.I):
        return None
    table_match = re.search(r"\btable\s+([\w.`]+)", text, re.I)
    return table_match[1] if table_match else ""


def _remove_comments_and_quotes(text: str) -> str:
    return _COMMENT_OR_QUOTE_PATTERN.sub(" x ", _LEADING_COMMENTS_PATTERN.sub("", text))
