"""Access control: token authentication, and checks of the Host and Origin headers."""

import base64
import hashlib
import hmac
import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from mobility.errors import InputError
from mobility.serving.http.messages import HttpError
from mobility.serving.settings import ServingSettings

TOKEN_VARIABLE = "MOBILITY_TOKEN"
_MIN_TOKEN_LENGTH = 16


class AccessPolicy(NamedTuple):
    """Replicas receive the token's digest, never the token."""

    token_digest: bytes | None
    # Prevents DNS rebinding against a server that has no token.
    requires_loopback_host: bool
    allowed_origins: frozenset[bytes]

    @classmethod
    def from_settings(
        cls, settings: ServingSettings, token: str | None = None, *, private: bool = False
    ) -> AccessPolicy:
        """`private` means that the server binds loopback only. Raises InputError if a required token is missing."""
        token = os.environ.get(TOKEN_VARIABLE) if token is None else token
        if token is not None and len(token := token.strip()) < _MIN_TOKEN_LENGTH:
            raise InputError(
                f"The token must have at least {_MIN_TOKEN_LENGTH} characters. Generate one: `openssl rand -hex 24`."
            )
        if token is None and not private and not settings.allow_no_token:
            raise InputError(
                f"A server that other machines can reach requires a token. Set {TOKEN_VARIABLE}, pass --token-file, "
                "or disable authentication with --allow-no-token (`allow_no_token: true` in a config)."
            )
        digest = None if token is None else hashlib.sha256(token.encode()).digest()
        origins = frozenset(origin.encode() for origin in settings.origins)
        return cls(digest, token is None and not settings.allow_no_token, origins)

    def check_host_and_origin(self, headers: Mapping[bytes, bytes]) -> None:
        """Raises HttpError for a browser's request from an origin that is not allowed."""
        host, origin = headers.get(b"host", b""), headers.get(b"origin")
        if self.requires_loopback_host and host and not is_loopback(_parse_hostname(host)):
            raise HttpError("Forbidden", "Without a token, the Host header must be localhost or 127.0.0.1.", 403)
        if origin is not None and origin not in self.allowed_origins and origin.partition(b"://")[2] != host:
            raise HttpError("Forbidden", "This origin is not allowed. Start the server with --origin.", 403)

    def check_token(self, headers: Mapping[bytes, bytes]) -> None:
        """Raises HttpError unless the token is the bearer token, or basic auth's password or sole user name."""
        if self.token_digest is None:
            return
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                user, _, password = base64.b64decode(credentials).partition(b":")
                credentials = password or user
        elif scheme.lower() != b"bearer":
            credentials = b""
        if not hmac.compare_digest(hashlib.sha256(credentials.strip()).digest(), self.token_digest):
            raise HttpError("Unauthorized", "Send the token as a bearer token, or as the basic auth password.", 401)


def is_loopback(hostname: str) -> bool:
    if hostname.lower() in ("127.0.0.1", "localhost"):
        return True
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False


def _parse_hostname(host_header: bytes) -> str:
    host = host_header.decode("latin-1")
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
