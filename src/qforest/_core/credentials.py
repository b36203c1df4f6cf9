"""Recognize credentials in environment arguments, and keep them out of files and messages."""

import functools
import json
import numbers
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"

# Argument names are matched as lowercase words, joined by underscores.
_CREDENTIAL_WORD = re.compile(
    r"(?:pass_?(?:word|wd|phrase|code)s?|pwd|pswd|secrets?|credentials?|token"
    r"|(?:api|access|auth|secret|private|licen[cs]e|app|account|client|subscription|encryption|signing|ssh)"
    r"_?(?:keys?|tokens)"
    r"|(?<![a-z])(?:o?auth|authori[sz]ation|authentication|creds?|bearer|jwt))(?![a-z])"
)
_AMBIGUOUS_WORD = re.compile(r"(?:^|_)(?:(?:db)?pass|pw|cookies?)$")  # a credential unless numeric, as low_pass is
_KEY_WORD = re.compile(r"(?:^|_)(?:key|sig|signature)$")  # a credential if the value looks random, unlike sort_key's
_NON_CREDENTIAL_NAME = re.compile(
    r"^(?:n|num|max|min)_|(?:^|_)per_|(?:^|_)(?:bos|eos|pad|unk|sep|cls|mask|start|end|stop)_token"
    r"|_(?:file|path|dir|directory|url|uri|endpoint|host|server|type|mode|method|scheme|name|column|policy)$"
)
_RANDOM_TEXT = re.compile(r"(?=\D*\d)(?=.*[A-Za-z0-9%+/]{12})[\w%+/=.~-]{16,}")

_USER_INFO = re.compile(
    r"://[^\s:/]*:(?!\d+[/?][^\s@]*=[^\s@]*@)(?P<url>(?:(?!://)\S)+)@"  # scheme://user:password@host
    r"|://(?P<token>[\w-]{20,})@"  # scheme://token@host
    r"|^(?!mailto:)[\w.-]+:(?!//)(?:oracle:\w+:\w+/)?(?P<dsn>\S+)@(?=[A-Za-z(/]|\d+\.\d+\.)"  # user:password@host
    r"|\bBearer\s+(?P<bearer>[\w.~+/=-]+)"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])(?:(?P<name>[\w.-]+)(?:\s*=|["']\s*:|:\s)\s*|--(?P<option>[\w-]+)\s+(?!-))""")
_ASSIGNED_VALUE = re.compile(
    r"""'((?:\\.|[^'\\])*)'|"((?:\\.|[^"\\])*)"|\{((?:\}\}|[^}])*)\}"""  # quoted, or in ODBC's braces
    r"|((?:(?! -)[^;=])+(?=;|$)|[^\s;]+?(?=&[\w.-]+=|[\s;]|$))"  # up to the next field
)
_MIN_SUBSTRING_LENGTH = 6  # a shorter credential is replaced only as a whole word, so that messages stay readable

_registered_values: set[str] = set()


def redact_arguments(arguments: Any) -> Any:
    """Return a copy of `arguments` with `REDACTED` for each credential, at any depth and inside strings.

    The result does not depend on the credentials' values, so it is safe to store, compare and hash. The values are
    registered for `redact_message`.
    """
    if isinstance(arguments, str):
        return _redact_string(arguments)
    if isinstance(arguments, Mapping):
        return {key: _redact_entry(key, value) for key, value in arguments.items()}
    if type(arguments) in (list, tuple):
        options = [item if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) else None for item in arguments]
        return type(arguments)(map(_redact_entry, [None, *options], arguments, strict=False))
    if arguments is None or isinstance(arguments, numbers.Number):
        return arguments
    redacted = _redact_string(text := repr(arguments))  # such as a dataclass with a password field
    return arguments if redacted == text else redacted


def register_credentials(arguments: Any) -> None:
    """Make `redact_message` replace the credentials in `arguments`, for the rest of this process."""
    redact_arguments(arguments)


def redact_message(message: str) -> str:
    """Replace each registered credential in `message`, such as the text of an exception or a traceback."""
    return _compile_pattern(frozenset(_registered_values)).sub(REDACTED, message)


def find_redacted_names(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments that contain `REDACTED`, which the user must supply again."""
    return [name for name, value in arguments.items() if REDACTED in repr(value)]


def is_credential(name: object, value: Any) -> bool:
    """Return whether the whole of `value` is a credential, given the key or argument `name` that holds it."""
    if not isinstance(name, str) or value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _NON_CREDENTIAL_NAME.search(words):
        return False
    if any(match.end() == len(words) for match in _CREDENTIAL_WORD.finditer(words)):
        return True
    if not isinstance(value, str | bytes) or re.fullmatch(r"[\d.]{1,5}", str(value)):  # as in password_length=8
        return False
    if _KEY_WORD.search(words) and _RANDOM_TEXT.fullmatch(str(value)):
        return True
    return bool(_CREDENTIAL_WORD.search(words) or _AMBIGUOUS_WORD.search(words))


def _redact_entry(name: Any, value: Any) -> Any:
    if not is_credential(name, value):
        return redact_arguments(value)
    _register_value(value)
    return REDACTED


def _redact_string(text: str) -> str:
    """Replace and register the credentials in a URL, a connection string or a command line."""
    spans = [match.span(str(match.lastgroup)) for match in _USER_INFO.finditer(text)]
    for assignment in _ASSIGNMENT.finditer(text):
        name = assignment["name"] or assignment["option"]
        value = _ASSIGNED_VALUE.match(text, assignment.end())
        if value and is_credential(name, value[value.lastindex or 0]):
            spans.append(value.span(value.lastindex or 0))
    segments, position = [], 0
    for start, end in sorted(spans):
        _register_value(text[start:end])
        if start >= position:
            segments += [text[position:start], REDACTED]
        position = max(position, end)
    return "".join([*segments, text[position:]])


def _register_value(value: Any) -> None:
    """Register a credential in each form that a message may contain: verbatim, escaped and URL-quoted."""
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            _register_value(item)
    elif value is not None and not isinstance(value, bool):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        escaped = (
            repr(text)[1:-1],
            repr(f'"{text}')[2:-1],
            repr(text.encode(errors="replace"))[2:-1],
            json.dumps(text)[1:-1],
        )
        quoted = (quote(text, safe="", errors="replace") for quote in (urllib.parse.quote, urllib.parse.quote_plus))
        if text.strip() and text != REDACTED:
            _registered_values.update([text, urllib.parse.unquote(text), *escaped, *quoted])


@functools.lru_cache(maxsize=1)
def _compile_pattern(values: frozenset[str]) -> re.Pattern[str]:
    alternatives = (
        re.escape(value) if len(value) >= _MIN_SUBSTRING_LENGTH else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
        for value in sorted(values, key=len, reverse=True)
    )
    return re.compile("|".join([REDACTED, *alternatives]))
