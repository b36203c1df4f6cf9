"""Parse settings and environment arguments that are given as key=value."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from qforest._core.credentials import redact_message, register_credentials
from qforest._core.exceptions import QForestError

_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}


def parse_key_values(pairs: Iterable[str]) -> dict[str, Any]:
    """Return a dict of the `pairs`. A value is parsed as a Python literal, then as a keyword, and else is a string."""
    parsed = {}
    for pair in pairs:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not (key and separator):
            register_credentials(re.sub(r"[:\s]+", "=", pair, count=1))  # as in password:VALUE
            raise QForestError(redact_message(f"Expected key=value, got {pair!r}."))
        try:
            value = ast.literal_eval(text)
        except ValueError, TypeError, SyntaxError:
            value = _KEYWORD_VALUES.get(text.lower(), text)
        parsed[key.replace("-", "_")] = value
    return parsed
