"""Every alert, once, for both Prometheus and Grafana.

No expression names or drops `site`, so each works with that label and without it. Texts say `.Labels` for `$labels`,
which some versions of Grafana would take for an environment variable when they read the file.
"""

from dataclasses import dataclass

_STREAM, _FOLDER = "{{ .Labels.stream }}", "{{ .Labels.folder }}"
_SITE = "{{ or .Labels.site .Labels.instance }}"
_RECENT_SECONDS = 900

_OF_STREAMS = {
    "non_finite": "NaN or infinity in the weights",
    "structure_changed": "Tensors were added, removed, reshaped or retyped",
    "zeroed": "Weights have turned to zeros",
    "update_spike": "An update is far above the recent ones",
    "stalled": "The weights have stopped changing",
    "rollback": "The weights went back to an earlier checkpoint's",
    "overdue": "The next checkpoint is overdue",
    "bad_checkpoint": "A checkpoint is corrupt, unreadable, unsupported or missed",
    "snapshot_space": "No room for a snapshot",
    "verify_failed": "A checkpoint differs from its reference",
    "check_failed": "A checkpoint would not load into its model",
    "probe_failed": "The model's outputs changed too much",
}
_OF_FEDERATIONS = {
    "client_norm": "A client's update is far from its usual size",
    "client_direction": "A client's updates have changed direction",
    "client_duplicate": "A client sent a copy of another update",
    "client_idle": "A client sent the global model back unchanged",
    "client_missing": "An expected client did not report",
    "aggregation_mismatch": "The clients' updates do not explain the global step",
}


@dataclass(frozen=True, slots=True)
class Alert:
    name: str
    expression: str
    summary: str
    description: str
    pending: str = "0s"
    severity: str | None = None
    """None leaves the series' own label, which follows the daemon's settings."""

    @property
    def labels(self) -> dict[str, str]:
        return {"severity": self.severity} if self.severity else {}

    @property
    def annotations(self) -> dict[str, str]:
        runbook = f"docs/runbook.md#{self.name.lower()}"
        return {"summary": f"{self.summary} at {_SITE}", "description": self.description, "runbook": runbook}


def alert_name(rule: str) -> str:
    return "Ckptmon" + rule.title().replace("_", "")


def _finding(name: str, matcher: str, what: str, dashboard: str) -> Alert:
    # A recent finding fires at once, even one that opened and closed between two scrapes. One with an old time must
    # stay open for two minutes, since a backfill opens and closes old ones as it goes. last_over_time spans a restart.
    expression = (
        f"time() - ckptmon_last_finding_timestamp_seconds{{{matcher}}} < {_RECENT_SECONDS}\n"
        "or\n"
        f"last_over_time(ckptmon_findings_open{{{matcher}}}[5m]) > 0\n"
        f"  and last_over_time(ckptmon_findings_open{{{matcher}}}[5m] offset 2m) > 0"
    )
    description = (
        "For the step, the tensors and the last good checkpoint, run `ckptmon findings` (with --all if it has closed), "
        f"or see the findings table of the dashboard 'ckptmon / {dashboard}'. `ckptmon ack` ends this alert."
    )
    return Alert(name, expression, f"{what}: {_STREAM}", description)


def _by_rule(rules: dict[str, str], dashboard: str) -> list[Alert]:
    return [_finding(alert_name(rule), f'rule="{rule}"', what, dashboard) for rule, what in rules.items()]


_OTHER = _finding(
    "CkptmonOtherFinding",
    'rule!~"{}"'.format("|".join([*_OF_STREAMS, *_OF_FEDERATIONS])),
    "A finding of the rule {{ .Labels.rule }}",
    "Stream",
)

_OF_DAEMON = [
    Alert(
        "CkptmonDown",
        'up{job="ckptmon"} == 0',
        "The daemon does not answer",
        "No run is being watched there. See `systemctl status ckptmon` and `journalctl -u ckptmon`.",
        "2m",
        "critical",
    ),
    Alert(
        "CkptmonNotScraped",
        'label_replace(absent(up{job="ckptmon"}), "instance", "this Prometheus", "", "")',
        "No daemon is scraped",
        "No other ckptmon alert can fire. Check that the scrape job is named ckptmon and has a target.",
        "5m",
        "warning",
    ),
    Alert(
        "CkptmonSiteUnreachable",
        'up{job="ckptmon-sites"} == 0',
        "No answer from the Prometheus",
        "That site's metrics and alerts no longer arrive here. Check its Prometheus and the network.",
        "5m",
        "critical",
    ),
    Alert(
        "CkptmonScansStopped",
        "time() - ckptmon_last_scan_timestamp_seconds\n"
        "  > ignoring (folder) group_left () (3 * ckptmon_rescan_interval_seconds + 300)\n"
        'unless ignoring (mode) ckptmon_watch_mode{mode="absent"} == 1',
        f"Scans of {_FOLDER} have stopped",
        "New checkpoints there go unseen. The usual cause is a hung network mount: try to list the folder.",
        "5m",
        "critical",
    ),
    Alert(
        "CkptmonFolderAbsent",
        'ckptmon_watch_mode{mode="absent"} == 1',
        f"The watched folder {_FOLDER} is absent",
        "It is not made yet, or was moved or unmounted. The log's `watching` event has the path and the reason.",
        "10m",
        "warning",
    ),
    Alert(
        "CkptmonFoldersUnreadable",
        "ckptmon_unreadable_folders > 0",
        f"Folders under {_FOLDER} cannot be listed",
        "Checkpoints in them go unseen. The log's `folder_unreadable` events name them.",
        "10m",
        "warning",
    ),
    Alert(
        "CkptmonDatabaseAway",
        "ckptmon_database_up == 0",
        "The database is away",
        "Snapshots go on while there is room, but nothing is judged, so no new finding can alert. See the log.",
        "2m",
        "critical",
    ),
    Alert(
        "CkptmonBacklog",
        # A backfill that shrinks is no trouble, nor is a short queue that keeps moving.
        "min_over_time(ckptmon_backlog_checkpoints[30m]) > 0\n"
        "and (\n"
        "  ckptmon_backlog_checkpoints - ckptmon_backlog_checkpoints offset 30m >= 3\n"
        "  or\n"
        "  ckptmon_backlog_checkpoints >= ckptmon_backlog_checkpoints offset 30m\n"
        "    and increase(ckptmon_diff_duration_seconds_count[30m]) == 0\n"
        ")",
        "Comparisons are falling behind",
        "For half an hour the queue has grown or stood still, so findings come late. Check threads and read_rate.",
        "5m",
        "warning",
    ),
    Alert(
        "CkptmonSnapshotDiskLow",
        "ckptmon_snapshot_room_bytes < ckptmon_snapshot_bytes / 4",
        "Snapshots are running out of room",
        "They have taken over 80% of what they may. Free some of the state folder's disk, or raise snapshots.budget.",
        "15m",
        "warning",
    ),
    Alert(
        "CkptmonWebhookFailing",
        "increase(ckptmon_webhook_failures_total[15m]) > 0",
        "Calls of the webhook fail",
        "Someone may not have heard of a finding: run `ckptmon findings`. The log's `webhook_failed` events say why.",
        "1m",
        "warning",
    ),
]

GROUPS = {
    "ckptmon-findings": [*_by_rule(_OF_STREAMS, "Stream"), _OTHER],
    "ckptmon-federation": _by_rule(_OF_FEDERATIONS, "Federation"),
    "ckptmon-daemon": _OF_DAEMON,
}
