"""Normalize column names and category labels, so that spelling variants compare equal."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

DateOrder = Literal["day-first", "month-first", "year-first"]

MISSING_VALUE_TOKENS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")  # in a numeric column, in lower case
BOOLEAN_VALUES = {"true": 1, "false": 0}

_MAX_LISTED_NAMES = 8
_IGNORED_PATTERN = re.compile(r"[\x00-\x08\x0e-\x1f\u200b\ufeff]|^'(?=\s*[=+\-@])")


def clean_text(text: str) -> str:
    """Return `text` in NFC, without control and zero-width characters, outer spaces, or a formula's escape quote."""
    return _IGNORED_PATTERN.sub("", unicodedata.normalize("NFC", text)).strip()


def normalize_label(label: object) -> str:
    """Return the same text for "Run", " Run" and "Run.", and for 3, "3" and "3.0". Letter case is preserved."""
    if (text := str(label)).isascii() and text.isalnum():  # such as each of a million ids
        return text
    text = " ".join(unicodedata.normalize("NFKC", clean_text(text)).split())
    return re.sub(r"(?<=\d)[.,]0{1,2}$|(?<=\w)\.$", "", text)


def make_label_key(label: object) -> str:
    """Return the case-folded normalized label, by which levels and actions are matched."""
    return normalize_label(label).casefold()


def make_name_key(name: object) -> str:
    """Return the key by which columns and features are matched, which is the same for "wear_m" and "Wear M"."""
    return make_label_key(str(name).replace("_", " "))


def is_short_code(key: str) -> bool:
    """Return whether a label key has too few distinct letters to be a word, like the genotype "aa" or the unit "mw"."""
    return len(set(filter(str.isalpha, key))) < 3 and key not in ("no", "ok", "on", "off")


def format_names(names: Sequence[str]) -> str:
    """Return a comma-separated list for a message, truncated with an ellipsis."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES)
