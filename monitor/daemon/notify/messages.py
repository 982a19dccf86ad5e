"""Which findings are sent, and in what words."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import get_args

from monitor.rules.problem import Severity
from monitor.store.deliveries import QueuedFinding
from monitor.store.states import Cause

STALE_SECONDS = 86_400
_SEVERITIES = get_args(Severity)
_APPRISE_TYPES = {"info": "info", "warning": "warning", "critical": "failure"}
# What begins a mention, a tag or a link's address in Slack, Discord, Teams, Google Chat, Mattermost and Zulip.
_MARKUP = re.compile(r"[@<](?=\S)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"

IsCatchingUp = Callable[[str, str, str], bool]
"""Whether checkpoints still wait to be recorded, given a watched folder's name, a stream and the stream's home."""


class Action(Enum):
    SEND = auto()
    HOLD = auto()
    SKIP = auto()


def action_for(
    finding: QueuedFinding, least: Severity, hold_seconds: float, now: float, is_catching_up: IsCatchingUp
) -> Action:
    """A finding in an old checkpoint is sent only if it still holds once the backfill has reached a live run's end."""
    if _SEVERITIES.index(finding.severity) < _SEVERITIES.index(least) or now - finding.created_at > STALE_SECONDS:
        return Action.SKIP
    if finding.created_at - finding.occurred_at <= hold_seconds:
        return Action.SEND
    if is_catching_up(finding.folder, finding.stream, finding.home):
        return Action.HOLD
    is_finished = finding.quiet_at is not None and finding.quiet_at < now
    is_over = finding.resolved_at is not None or finding.cause != Cause.HOLDS
    return Action.SKIP if is_finished or is_over else Action.SEND


def batches(findings: Sequence[QueuedFinding]) -> list[list[QueuedFinding]]:
    """Findings of one rule and severity in one stream go as one message: the first, and a count."""
    grouped: dict[tuple[str, ...], list[QueuedFinding]] = {}
    for each in findings:
        grouped.setdefault((each.site, each.stream, each.rule, each.severity), []).append(each)
    return list(grouped.values())


def webhook_payload(batch: Sequence[QueuedFinding]) -> dict[str, object]:
    first = batch[0]
    text = f"{_title(first)}: {_body(batch)}"
    return {
        # In Slack a tensor named <!channel> would otherwise notify everyone.
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
        "site": first.site,
        "finding_id": first.id,
        "created_at": datetime.fromtimestamp(first.created_at, UTC).isoformat(),
        "count": len(batch),
        "stream": first.stream,
        "client": first.client,
        "step": first.step,
        "path": first.path,
        "rule": first.rule,
        "severity": first.severity,
        "message": first.message,
    }


def apprise_payload(batch: Sequence[QueuedFinding], public_url: str | None) -> dict[str, object]:
    first = batch[0]
    return {
        "title": _without_markup(_title(first)),
        "body": _without_markup(_body(batch)),
        "link": f"{public_url.rstrip('/')}/findings/{first.id}" if public_url else None,
        "type": _APPRISE_TYPES[first.severity],
    }


def _title(finding: QueuedFinding) -> str:
    return f"[{finding.severity}] {finding.rule} in {finding.stream} at {finding.site}"


def _body(batch: Sequence[QueuedFinding]) -> str:
    return batch[0].message + (f" (and {len(batch) - 1} more like it)" if len(batch) > 1 else "")


def _without_markup(text: str) -> str:
    """Breaks up mentions and links with an invisible character, since no escape works in every chat tool."""
    return _MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
