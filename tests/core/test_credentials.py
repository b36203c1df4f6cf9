import dataclasses
import urllib.parse

import pytest

from qforest._core import credentials
from qforest._core.credentials import REDACTED, find_redacted_names, redact_arguments, redact_message

FAKE_SECRET = "n0tAreal1credential"


@pytest.fixture(autouse=True)
def isolate_registered_values(monkeypatch):
    monkeypatch.setattr(credentials, "_registered_values", set())


CREDENTIAL_NAMES = (
    "password PASSWD db_pwd dbPassword PGPASSWORD token hf_token apitoken accessToken client_secret secret_key api_key"
    " X-API-Key APIKey apikey aws_access_key_id AWS_SECRET_ACCESS_KEY auth basic_auth oauth2 Authorization credentials"
    " password2 password_prod smtp_pass private_key openai_key auth_header"
)


@pytest.mark.parametrize("name", CREDENTIAL_NAMES.split())
def test_credential_names_are_redacted(name):
    assert redact_arguments({name: FAKE_SECRET, "rate": 2}) == {name: REDACTED, "rate": 2}
    assert redact_message(f"rejected {FAKE_SECRET}!") == f"rejected {REDACTED}!"


def test_non_credential_arguments_are_unchanged():
    arguments = {
        "n_tokens": 5, "max_tokens": 9, "tokens": ["a", "b"], "sort_key": "due_date_2024_quarter", "key": "price",
        "author": "Ada", "token_rate": 0.5, "cost_per_token": 0.1, "eos_token": "</s>", "tokenizer": "bpe",
        "password_length": 8, "password_file": "/run/pw", "use_auth": True, "token": None, "auth_mode": "basic",
        "n_secretaries": 20, "low_pass": 0.3, "passengers": 4, "bypass": "left", "keys": ["red"], "shift": "08:00@2",
        "url": "https://ada@example.invalid:8080/a?max_tokens=5&key=price", "owner": "mailto:ada@example.invalid",
        "api": "http://example.invalid:80/users?email=ada@example.invalid", "grid": [(1, 2.5), {"a": "S:F"}],
    }  # fmt: skip
    assert redact_arguments(arguments) == arguments


@pytest.mark.parametrize(
    ("template", "password"),
    [
        ("postgresql://ada:{}@db.invalid:5432/plant", "p@ss/w:rd"),
        ("redis://:{}@db.invalid", "4711"),
        ("https://{}@git.invalid/repo", "ghp_" + FAKE_SECRET),
        ("ada:{}@tcp(db.invalid)/plant", FAKE_SECRET),
        ("jdbc:oracle:thin:ada/{}@db.invalid:1521", FAKE_SECRET),
        ("Server=db;Uid=ada;Pwd={};Timeout=3", "two words"),
        ("Driver=x;PWD={{{}}};Timeout=3", "a;b=c"),
        ("host=db password={} port=5432", "a&b"),
        ("host=db password='{}' port=5432", "two words"),
        ("https://api.invalid/v1?site=3&api_key={}&page=2", FAKE_SECRET),
        ("AccountName=a;AccountKey={};Suffix=b", FAKE_SECRET + "=="),
        ('{{"user": "ada", "password": "{}", "tls": true}}', FAKE_SECRET),
        ("simulate --password {} --fast", FAKE_SECRET),
        ("Bearer {}", FAKE_SECRET),
    ],
)
def test_only_the_credential_in_a_string_is_redacted(template, password):
    expected = template.format(REDACTED)
    assert redact_arguments(template.format(password)) == redact_arguments(expected) == expected
    assert redact_message(f"Login with {password} failed") == f"Login with {REDACTED} failed"


def test_nested_credentials_are_redacted_and_reported_by_argument_name():
    login = dataclasses.make_dataclass("Login", ["user", "password"])("ada", FAKE_SECRET)
    arguments = {"sites": [{"host": "a", "pwd": 4711}], "auth": ("ada", FAKE_SECRET), "login": login, "rate": 2}
    redacted = redact_arguments(arguments)
    assert redacted["sites"] == [{"host": "a", "pwd": REDACTED}]
    assert FAKE_SECRET not in repr(redacted)
    assert find_redacted_names(redacted) == ["sites", "auth", "login"]
    assert redact_message("4711 at step 147110") == f"{REDACTED} at step 147110"


def test_escaped_forms_of_a_credential_are_redacted():
    password = "it's a\\b ü"
    redact_arguments({"password": password})
    for text in (repr(password), repr(password.encode()), urllib.parse.quote(password)):
        assert redact_message(text).strip("b'\"") == REDACTED
