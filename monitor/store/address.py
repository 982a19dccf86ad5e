"""Parses the `db` setting: a SQLite file, or a Postgres address in any form that psql takes."""

import re
from contextlib import suppress
from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from monitor.errors import install_hint

_POSTGRES = "postgresql+psycopg"
_EXAMPLE = (
    "give a file's path, postgresql://user:password@host/database (with @, / and % in the password percent-encoded) "
    "or host=... dbname=..."
)
_POSTGRES_SCHEME = re.compile(r"postgres(ql)?(\+\w+)?://")
# Not any `word=`: a path such as `run=3/history.db` is a file.
_KEYWORDS = re.compile(r"(^|\s)(host|hostaddr|port|dbname|user|service|passfile|sslmode)\s*=|password\s*=")
_PORTS = re.compile(r"[0-9,]*")
_SECRET_OPTIONS = ("password", "sslpassword", "oauth_client_secret")


def parse(text: str) -> URL:
    """Raises ValueError, which never repeats the text: it may hold a password."""
    if scheme := _POSTGRES_SCHEME.match(text):
        return _postgres_url("postgresql://" + text[scheme.end() :])
    if not text.startswith(("/", "./", "../", "~", "sqlite:")) and _KEYWORDS.search(text):
        return _as_libpq_reads(text)
    if "://" not in text and not text.startswith(("postgres:", "postgresql:", "sqlite:")):
        return URL.create("sqlite", database=text)
    url = _as_sqlalchemy_reads(text)
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise ValueError(f"not a SQLite file or a Postgres URL; {_EXAMPLE}")
    return url.set(drivername="sqlite")


def _postgres_url(text: str) -> URL:
    """Reads a URL as psql does, or else as SQLAlchemy does.

    SQLAlchemy also takes `/` and `%` unencoded in a password, and in the options `+` for a space and a repeated `host`.
    """
    options = text.rpartition("@")[2].partition("?")[2]
    if "+" not in options and options.count("host=") < 2:
        with suppress(ValueError):
            return _as_libpq_reads(text)
    url = _as_sqlalchemy_reads(text)
    if "@" in f"{url.host}{url.database}":
        raise ValueError(f"not a Postgres URL; {_EXAMPLE}")
    return url.set(drivername=_POSTGRES)


def _as_sqlalchemy_reads(text: str) -> URL:
    try:
        return make_url(text)
    except (ArgumentError, ValueError):
        raise ValueError(f"not a database URL; {_EXAMPLE}") from None


def _as_libpq_reads(text: str) -> URL:
    try:
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict
    except ImportError:
        raise ValueError(f"Postgres needs the `postgres` extra; {install_hint('postgres')}") from None
    try:
        options = {key: str(value) for key, value in conninfo_to_dict(text).items()}
    except ProgrammingError:
        raise ValueError(f"not a Postgres address; {_EXAMPLE}") from None
    user, password, database = (options.pop(key, None) for key in ("user", "password", "dbname"))
    host, port = options.pop("host", ""), options.pop("port", "")
    # An unencoded @ or / puts part of the password into a field that we show.
    is_misread = "@" in host[1:] or ("@" in (database or "") and text.startswith("postgresql://"))
    if is_misread or not _PORTS.fullmatch(port) or port.count(",") not in (0, host.count(",")):
        raise ValueError(f"not a Postgres address, or its ports do not fit its hosts; {_EXAMPLE}")
    if "," not in host:
        if ":" in host and host.count(":") == 1 and not host.startswith("/"):
            raise ValueError("the host has a port in it; give host=NAME port=NUMBER")
        return URL.create(_POSTGRES, user, password, host or None, int(port) if port else None, database, options)
    options["host"] = host
    if port:
        options["port"] = port if "," in port else ",".join([port] * len(host.split(",")))
    return URL.create(_POSTGRES, user, password, database=database, query=options)


def shown(url: URL) -> str:
    """The address for messages and logs, without its password and options."""
    if url.drivername == "sqlite":
        return str(url.database)
    place = {key: value for key, value in url.query.items() if key in ("host", "port", "service")}
    text = url.set(drivername="postgresql", query=place).render_as_string(hide_password=True)
    return text.replace("%2C", ",")


def secrets(url: URL) -> list[str]:
    """The passwords, in each form that a library's message might hold."""
    passwords = [url.password, *(word for key in _SECRET_OPTIONS for word in url.normalized_query.get(key, ()))]
    # Masking a password that is also a name would garble the log, and give it away by that.
    passwords = [word for word in passwords if word not in (url.username, url.database, url.host)]
    return [form for word in passwords if word and len(word) > 3 for form in (word, quote(word, safe=""))]
