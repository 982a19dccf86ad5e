"""Database URLs as people write them, and their secrets."""

from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

_EXAMPLE = (
    "give a file's path or postgresql://user:password@host/database, with @, / and : in the password percent-encoded"
)


def parse(text: str) -> URL:
    """Raises ValueError, which never repeats the text: it may hold a password."""
    if "://" not in text and "password=" not in text and not text.startswith(("postgres:", "postgresql:", "sqlite:")):
        return URL.create("sqlite", database=text)
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise ValueError(f"not a database URL; {_EXAMPLE}") from None
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    if url.get_backend_name() not in ("postgres", "postgresql") or "@" in f"{url.host}{url.database}":
        raise ValueError(f"not a SQLite file or a Postgres URL; {_EXAMPLE}")
    return url.set(drivername="postgresql+psycopg")


def shown(url: URL) -> str:
    if url.drivername == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)


def secrets(url: URL) -> list[str]:
    passwords = [url.password, *url.normalized_query.get("password", ())]
    # Masking a password that is also a name would garble the log, and give it away by that.
    passwords = [word for word in passwords if word not in (url.username, url.database, url.host)]
    return [form for word in passwords if word and len(word) > 3 for form in (word, quote(word, safe=""))]
