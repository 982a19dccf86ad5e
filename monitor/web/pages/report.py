"""The one-file report: the pages of some runs and federations, with their scripts, for use without a server."""

import time
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256

from markupsafe import Markup
from sqlalchemy import Connection

from monitor.reports import lookup
from monitor.reports.lookup import Subject
from monitor.reports.redaction import Redaction
from monitor.web.pages.address import Address, of_subject
from monitor.web.pages.context import Context
from monitor.web.pages.rendering import Renderer, asset

MOST_VIEWS, MOST_VIEW_BYTES = 400, 12 << 20
"""Views are added, those fewest clicks away first, until one of these is reached."""


def report(connection: Connection, subjects: Sequence[Subject]) -> str:
    """The HTML of a report. Where clients are given without their federation, it names none of its other clients."""
    streams = list({row.id: row for subject in subjects for row in subject.streams}.values())
    federation_ids = {row.federation_id for row in streams if row.client is not None}
    fellows = [row for row in lookup.streams_at(connection, None) if row.federation_id in federation_ids]
    redaction = Redaction({row.client for row in fellows if row.client}, {row.client for row in streams if row.client})
    context = Context(connection, streams, redaction=redaction)
    addresses: list[Address] = []
    numbers: dict[Address, int] = {}

    def href(address: Address) -> str:
        if address not in numbers:
            numbers[address] = len(addresses)
            addresses.append(address)
        return f"#view-{numbers[address]}"

    for address in _first_views(subjects, context):
        href(address)
    required, renderer = len(addresses), Renderer(href, is_live=False, redaction=redaction)
    views: list[tuple[int, str, Markup]] = []
    size = 0
    for number, address in enumerate(addresses):  # grows as the views link to others
        if number >= required and (len(views) >= MOST_VIEWS or size >= MOST_VIEW_BYTES):
            break
        try:
            title, content = renderer.view(context, address)
        except lookup.NoSingleMatch:
            if number < required:
                raise
            continue
        views.append((number, title, content))
        size += len(content)
    scripts = [asset(name).decode() for name in ("plotly.js", "pages.js")]
    hashes = " ".join(f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'" for script in scripts)
    return renderer.template(
        "report.html",
        views=views,
        is_cut=len(views) < len(addresses),
        created_at=time.time(),
        policy=f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; img-src data: blob:",
        style=Markup(asset("pages.css").decode()),
        scripts=list(map(Markup, scripts)),
    )


def _first_views(subjects: Sequence[Subject], context: Context) -> list[Address]:
    """The overview if there are several subjects, and each subject's own view."""
    shown = subjects
    if context.redaction:
        shown = [Subject(row.name, [row]) for row in context.streams]
    return [*([Address()] if len(shown) > 1 else []), *map(of_subject, shown)]
