"""Authentication, origins, and the errors of `mobility serve` at startup."""

import base64
import socket

import pytest

from mobility.cli.main import app
from mobility.errors import InputError
from mobility.serving.http.auth import AccessPolicy
from mobility.serving.http.messages import HttpError
from mobility.serving.settings import ServingSettings
from tests.serving.servers import ALLOWED_ORIGIN, TOKEN, find_free_port


def encode_basic_auth(credentials):
    return f"Basic {base64.b64encode(credentials.encode()).decode()}"


def is_accepted(check, **headers):
    try:
        check({name.encode(): value.encode() for name, value in headers.items()})
    except HttpError:
        return False
    return True


def test_only_the_correct_token_is_accepted():
    check = AccessPolicy.from_settings(ServingSettings(), f"{TOKEN}\n").check_token
    valid = [f"Bearer {TOKEN}", f"bearer {TOKEN}", encode_basic_auth(f"anyone:{TOKEN}"), encode_basic_auth(f"{TOKEN}:")]
    invalid = [
        "",
        "Bearer ",
        TOKEN,
        f"Bearer {TOKEN}x",
        f"Digest {TOKEN}",
        encode_basic_auth(":"),
        encode_basic_auth(f"{TOKEN}:x"),
        "Basic é",
    ]
    assert [header for header in valid + invalid if is_accepted(check, authorization=header)] == valid


def test_host_and_origin_must_be_allowed(monkeypatch):
    monkeypatch.delenv("MOBILITY_TOKEN", raising=False)
    check = AccessPolicy.from_settings(ServingSettings(origins=(ALLOWED_ORIGIN,)), private=True).check_host_and_origin
    assert all(is_accepted(check, host=host) for host in ("localhost:8000", "127.0.0.1", "[::1]:8000"))
    assert not any(is_accepted(check, host=host) for host in ("rebound.example:8000", "127.0.0.1.example"))
    origins = [ALLOWED_ORIGIN, "http://localhost:8000", "http://localhost:8001", "null", f"{ALLOWED_ORIGIN}.example"]
    assert [origin for origin in origins if is_accepted(check, host="localhost:8000", origin=origin)] == origins[:2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "--routes"),
        ("--routes m --host 0.0.0.0", "requires a token"),
        ("--routes m --token-file empty", "16 characters"),
        ("--routes m --origin *", "origins"),
        ("--routes m --port BUSY", "Cannot listen"),
        ("--routes m --port FREE", "not a model"),
    ],
)
def test_invalid_arguments_are_refused_before_ray_starts(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("MOBILITY_TOKEN", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "empty").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match=cause):
        arguments = arguments.replace("BUSY", str(busy.getsockname()[1])).replace("FREE", str(find_free_port())).split()
        app(["serve", *arguments])
