"""Finds the spans of secrets in text, by their format or by the name that precedes them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from oop_engine.redaction import MASK
from oop_engine.redaction.secret_names import SecretNameMatcher

type Span = tuple[int, int]

_KEY_END_PATTERN = re.compile(r"""(\\{0,15}+(?:""|["']))\s*+:\s*+(?=[{\[]|\1)""")
NON_SECRET_VALUES = frozenset(
    {MASK, "None", "%s", "str", "string", "large_string", "binary", "bigint"}
)
"""Values that follow a secret's name in a template or a schema, and are not secrets."""

_QUOTED = (
    r"""[rbuRBUfFtT]{0,2}(?P<quote>\\?(?:\"\"\"|\'\'\'|["']))"""
    r"(?P<quoted>(?:(?!(?P=quote))(?s:\\.|[^\\])){1,8192}+)(?P=quote)"
)
_ASSIGNMENT = r"""(?:\\*+["']{1,2}\]?)?[ \t]*+(?:[=!]=|=>|=|:(?!:))[ \t]*+"""
_LITERAL = rf"""(?![rbuRBUfFtT]{{0,2}}(?:""(?!")|''(?!'))){_QUOTED}"""
_UNQUOTED_TAIL = r"""[^\s"',;&)}\]]*+"""
_UNQUOTED = (
    rf"""(?P<quoted>[^\s"',;&)}}\]<({{\[\\]{_UNQUOTED_TAIL}"""
    rf"""(?:[&)](?![\w.-]*=)\w{_UNQUOTED_TAIL})*+)(?!["']\w)"""
)
_AUTH_SCHEME = r"(?i:(?:bearer|basic|token|digest|negotiate|ntlm|apikey|oauth|bot) (?=\S))?+"
_YAML_BLOCK = r": *[>|][+-]? *\r?\n(?P<indent> ++)(?P<quoted>.*+(?:(?:\r?\n)++(?P=indent).*+)*+)"
_NOT_COLUMN_METHOD = "".join(
    rf"(?<!\.{method})"
    for method in ("select", "drop", "groupBy", "orderBy", "sort", "toDF", "withColumnRenamed")
)
"""Two strings in parentheses are a setting and its value, except in these DataFrame methods."""
LITERAL_PATTERN = re.compile(_LITERAL)
_NEXT_LITERAL_PATTERN = re.compile(rf"\s*,\s*{_LITERAL}")


class _AssignmentSyntax(NamedTuple):
    """One syntax in which text assigns a value to a name."""

    prefix_pattern: re.Pattern[str]
    """Matches the text that ends at the end of the name."""
    value_pattern: re.Pattern[str]
    is_text_only: bool
    """Whether, in source code, the syntax applies only inside a string or a comment."""


_ASSIGNMENT_SYNTAXES = tuple(
    _AssignmentSyntax(re.compile(rf"{prefix_pattern}\Z"), re.compile(value_pattern), is_text_only)
    for prefix_pattern, value_pattern, is_text_only in (
        ("", rf"(?::[\w\[\]|., ]{{1,40}}(?==))?{_ASSIGNMENT}(?P<list>[(\[]\s*)?{_LITERAL}", False),
        (rf"""{_NOT_COLUMN_METHOD}\(\s*["'][\w.-]+""", rf"""["'],\s*{_LITERAL}\s*\)""", False),
        (r"""["']--[\w.-]+""", rf"""["'],\s*(?!["']-){_LITERAL}""", False),
        (r"(?:\bPASSWORD|--[\w.-]+)", rf" {_LITERAL}", True),
        (r"--[\w.-]+", rf" (?!-){_UNQUOTED}", True),
        (r"<[\w.-]+", r">(?P<quoted>[^<]{1,8192}+)</", True),
        ("(?i:cookie)", r""": *(?P<quoted>\w[^\n"'\\]{0,8192}+)""", True),
        (r"""\[\s*["'][\w.-]+""", rf"""["'],\s*{_LITERAL}\s*\]""", True),
        (
            rf"(?i:name|key){_ASSIGNMENT}[\"'][\w.-]+",
            rf"[\"'],\s*[\"']?[Vv]alue{_ASSIGNMENT}{_LITERAL}",
            False,
        ),
        ("", r"""%3[Dd](?P<quoted>(?:(?!%26)[^\s&"'])++)""", True),
        ("", _YAML_BLOCK, True),
        # ODBC's braces, unless their content looks like a template field or a dict.
        ("", r"""=\{(?!\d?\}|[a-z_]+[}.(\[]|[A-Z_]+\}|["'])(?P<quoted>[^\n}]{1,200}+)\}""", True),
        ("", rf"{_ASSIGNMENT}{_AUTH_SCHEME}{_UNQUOTED}", True),
    )
)
_NAME_PATTERN = re.compile(
    r"""(?<![\w.-])(?:--[\w.-]{1,78}+|[\w.-]{1,80}+(?=[ \t]*+(?:[:=!>]|%3[Dd]|\\*+["'])))"""
)
_NAME_KEY_PATTERN = re.compile(r"""["'](?i:name|key)\\*+["']++\s*+:\s*+\\*+["']++\Z""")
_VALUE_KEY_PATTERN = re.compile(r"""["'][Vv]alue(?=\\*+["']++\s*+:)""")
_OBJECT_BOUNDARY_PATTERN = re.compile(r"\}\s*+(?:[,\]}\n]|\Z)|\}\s*+\{")
_MAX_SETTING_LENGTH = 4000
_ERROR_MESSAGE_WORDS = frozenset(
    {"expected", "unexpected", "found", "missing", "required", "must", "cannot"}
)
"""Words that follow a secret's name in an error, as in `invalid token: expected a number`."""
_SECRET_FORMAT_PATTERN = re.compile(
    r"""://[^\s/:@"']{0,200}+:(?!\d+/|[{<]|%s@|%\(|\$\{|\$[A-Z_]+@)([^\s"']{1,200})@"""
    r"""|://([^\s/:@"'{]{16,200}+)@"""
    r"""|jdbc:oracle:\w+:\w+/([^\s@"'{]{1,200}+)@"""
    r"""|[?&](?:key|sig|[\w-]{0,20}[Ss]ignature)=([^\s&"'{<]+)"""
    r"|\b(?:Bearer|Basic) ((?=[\w.~+/-]*[\d=])[\w.~+/=-]{8,})"
    r"|\b((?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_\w{30,}|github_pat_\w{30,}|xox[abprs]-[\w-]{10,}"
    r"|sk[-_](?=[\w-]{0,200}\d)[\w-]{20,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,1000}+\.eyJ[\w-]{8,}\.[\w-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----((?s:.)+?)(?:-----END|\Z)"
)
FORMAT_PREFILTER_PATTERN = re.compile(
    r"://|[?&]|jdbc:|B(?:earer|asic) |A[KS]IA|gh._|github_|xox|sk[-_]|dapi|eyJ|-----B"
)


def find_text_secrets(text: str, matcher: SecretNameMatcher) -> list[Span]:
    spans = find_spans_by_format(text)
    if matcher.has_candidate_name(text):
        spans += find_spans_by_name(text, matcher, (0, len(text)))
    return spans


def find_spans_by_format(text: str) -> list[Span]:
    """Return the spans of secrets with a known format, such as URL passwords and API tokens."""
    matches = _SECRET_FORMAT_PATTERN.finditer(text) if FORMAT_PREFILTER_PATTERN.search(text) else ()
    return [match.span(match.lastindex or 0) for match in matches]


def find_spans_by_name(
    text: str, matcher: SecretNameMatcher, search_span: Span, is_code: bool = False
) -> Iterator[Span]:
    """Yield the spans of the values that follow secret names within `search_span`.

    A value is scanned only after a secret's name, and only once, so the time is linear.
    """
    scanned_end, end = search_span
    json_scanned_end = scanned_end
    for name_match in _NAME_PATTERN.finditer(text, *search_span):
        if name_match.start() < scanned_end or not matcher.is_secret_name(name_match[0]):
            continue
        if not is_code and name_match.start() >= json_scanned_end:
            key_end = _find_value_key_end(text, name_match) or name_match.end()
            json_spans, json_scanned_end = find_json_value_strings(text, key_end, end)
            yield from (span for span in json_spans if text[slice(*span)] not in NON_SECRET_VALUES)
        for prefix_pattern, value_pattern, is_text_only in _ASSIGNMENT_SYNTAXES:
            if is_code and is_text_only:
                continue
            if not (value_match := value_pattern.match(text, name_match.end(), end)):
                continue
            prefix_start = max(name_match.start() - 40, 0)
            has_prefix = prefix_pattern.search(text, prefix_start, name_match.end())
            if has_prefix and value_match["quoted"] not in NON_SECRET_VALUES | _ERROR_MESSAGE_WORDS:
                is_list = value_match.groupdict().get("list")
                while value_match:
                    scanned_end = value_match.end("quoted")
                    yield value_match.span("quoted")
                    if not is_list:
                        break
                    value_match = _NEXT_LITERAL_PATTERN.match(text, value_match.end(), end)
                break


def _find_value_key_end(text: str, name_match: re.Match[str]) -> int | None:
    """If `name_match` is the `name` of a JSON object, return the end offset of its `value` key."""
    start, end = name_match.span()
    if not _NAME_KEY_PATTERN.search(text, max(start - 60, 0), start):
        return None
    following = _VALUE_KEY_PATTERN.search(text, end, end + _MAX_SETTING_LENGTH)
    if following and not _OBJECT_BOUNDARY_PATTERN.search(text, end, following.start()):
        return following.end()
    *_, preceding = (
        None,
        *_VALUE_KEY_PATTERN.finditer(text, max(start - _MAX_SETTING_LENGTH, 0), start),
    )
    if preceding and not _OBJECT_BOUNDARY_PATTERN.search(text, preceding.end(), start):
        return preceding.end()
    return None


def find_json_value_strings(text: str, start: int, end: int) -> tuple[list[Span], int]:
    """Return the spans of the strings in a JSON value, except keys, and the value's end offset.

    `start` is the end of the name of the value's key. The JSON may be quoted again, as in a CSV.
    """
    opening = _KEY_END_PATTERN.match(text, start, end)
    if opening is None:
        return [], start
    spans, depth = [], 0
    for token in _compile_token_pattern(opening[1]).finditer(text, opening.end(), end):
        if token["bracket"]:
            depth += 1 if token["bracket"] in "[{" else -1
        elif token["text"] and not (token["key"] and depth):
            spans.append(token.span("text"))
        if depth <= 0 or (token["quote"] and not token["closed"]):
            return spans, token.end()
    return spans, end


@lru_cache
def _compile_token_pattern(quote: str) -> re.Pattern[str]:
    """Return the pattern of a bracket, or of a string that is delimited by `quote`.

    Each level of quoting doubles the backslashes in the string.
    """
    backslash = re.escape("\\" * (quote.count("\\") + 1))
    opening = r"""["']""" if len(quote) == 1 else re.escape(quote)  # Python's reprs mix the two.
    text = rf"(?:{backslash}(?:{backslash}|(?P=quote))|(?!(?P=quote)).)*+"
    string = rf"(?P<quote>{opening})(?P<text>{text})(?P<closed>(?P=quote))?(?P<key>\s*:)?"
    return re.compile(rf"(?P<bracket>[][{{}}])|{string}")
