"""Parses SQL with sqlglot, and refuses the text that sqlglot and Spark would read differently."""

from itertools import pairwise

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import ParseError


def parse_sql(text: str) -> exp.Expr:
    for left, right in pairwise(sqlglot.tokenize(text, "spark")):
        # sqlglot reads 'O''Hara' as two strings, whereas Spark may read an escaped quote.
        if left.token_type == right.token_type == TokenType.STRING and right.start == left.end + 1:
            raise ParseError("a string has a doubled quote")
    return sqlglot.parse_one(text, dialect="spark")
