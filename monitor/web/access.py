"""Who may see the pages and the API. They show paths and tensor names, which /metrics does not."""

from enum import Enum, auto
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request

from monitor.config.settings import Settings, host_and_port
from monitor.store import tokens
from monitor.store.tokens import TokenRole
from monitor.web.backend import Backend


class Access(Enum):
    GRANTED = auto()
    FOREIGN_HOST = auto()
    """On loopback, under a name that a web site could have pointed at this machine."""
    CLOSED = auto()
    """Beyond loopback, while there is no viewer's token."""
    TOKEN_NEEDED = auto()


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own_host(header: str, settings: Settings) -> bool:
    """The port does not count, since an SSH tunnel changes it."""
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return False
    if not parts.hostname or parts.netloc != header or "@" in header:
        return False
    named = {host_and_port(settings.listen)[0].lower(), urlsplit(settings.public_url or "").hostname}
    return is_loopback(parts.hostname) or parts.hostname in named


def cookie_name(request: Request) -> str:
    """Browsers share cookies between a host's ports, and each port may be another daemon."""
    return f"ckptmon_token_{request.scope['server'][1]}"


def presented_token(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else request.cookies.get(cookie_name(request), "")


def access_of(backend: Backend, host_header: str, secret: str) -> Access:
    """Reads the database each time, so that a new or a revoked token counts at once."""
    if is_loopback(backend.host):
        return Access.GRANTED if is_own_host(host_header, backend.settings) else Access.FOREIGN_HOST
    with backend.reading() as connection:
        token = tokens.find(connection, secret)
        if token and token.role == TokenRole.READ:
            return Access.GRANTED
        return Access.TOKEN_NEEDED if tokens.any_valid(connection, TokenRole.READ) else Access.CLOSED
