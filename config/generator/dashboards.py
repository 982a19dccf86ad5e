"""The three dashboards. Their menus come from Prometheus, so that all but the history rows work without Postgres."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from config.generator import panels, queries
from config.generator.alerts import rules_of
from config.generator.panels import Bands, chart, label_table, linked_to_streams, number
from config.generator.queries import matcher

_SITE = matcher("site")
_STREAM = f"{_SITE}, {matcher('stream')}"
_FEDERATION = f"{_SITE}, {matcher('federation')}"
_HISTORY = "History (needs Postgres)"
_NONE_IS_GOOD: Bands = ((None, "green"), (1, "red"))
_DECADES: Bands = (
    (None, "transparent"),
    (1e-30, "#440154"),
    (1e-5, "#414487"),
    (1e-4, "#2a788e"),
    (1e-3, "#22a884"),
    (1e-2, "#7ad151"),
    (1e-1, "#fde725"),
)


def _laid_out(board: Dashboard, rows: Mapping[str, Sequence[Any]]) -> Dashboard:
    for title, members in rows.items():
        board.with_row(Row(title))
        for panel in members:
            board.with_panel(panel)
    return board


def _open_findings(scope: str, severity: str = "warning|critical") -> str:
    """0 where a daemon answers and has none, and no data where none answers."""
    found = f'sum(ckptmon_findings_open{{{scope}, severity=~"{severity}"}})'
    return f"{found} or 0 * sum(ckptmon_database_up{{{_SITE}}})"


def _rule_tiles() -> list[Any]:
    """A tile for each rule of streams, which counts its open findings and notes."""
    none = f"0 * sum(ckptmon_last_step{{{_STREAM}}})"
    bands: Bands = ((None, "green"), (1, "orange"))
    return [
        number(rule.name, f'sum(ckptmon_findings_open{{{_STREAM}, rule="{rule.name}"}}) or {none}', bands=bands)
        .description(f"{rule.raised_when}.")
        .height(3)
        for rule in rules_of("stream")
    ]


def overview() -> Dashboard:
    now = [
        number("Critical findings", _open_findings(_SITE, "critical"), bands=_NONE_IS_GOOD),
        number("Warnings", _open_findings(_SITE, "warning"), bands=((None, "green"), (1, "orange"))),
        number("Streams", f"count(ckptmon_last_step{{{_SITE}}})"),
        number("Daemons down", f'sum(1 - up{{job="ckptmon", {_SITE}}})', bands=_NONE_IS_GOOD),
        number("Databases down", f"sum(1 - ckptmon_database_up{{{_SITE}}})", bands=_NONE_IS_GOOD),
        number("Backlog", f"sum(ckptmon_backlog_checkpoints{{{_SITE}}})"),
        linked_to_streams(
            label_table(
                "Open findings", f"sum by (site, stream, rule, severity) (ckptmon_findings_open{{{_SITE}}}) > 0", "open"
            ).no_value("None")
        ),
        linked_to_streams(
            label_table(
                "Streams",
                f"time() - max by (site, stream) (ckptmon_last_checkpoint_timestamp_seconds{{{_SITE}}})",
                "since the last checkpoint",
                "s",
            )
        ),
        chart("Relative change", f"ckptmon_relative_change_ratio{{{_SITE}}}", "{{stream}}", "sci", log=True),
        chart("Non-finite values", f"ckptmon_nonfinite_elements{{{_SITE}}}", "{{stream}}"),
        chart(
            "Checkpoints an hour",
            f"sum by (site, status) (increase(ckptmon_checkpoints_total{{{_SITE}}}[1h]))",
            "{{status}}",
        ),
    ]
    durations = f"sum by (site, le) (rate(ckptmon_diff_duration_seconds_bucket{{{_SITE}}}[1h]))"
    daemon = [
        chart("Backlog", f"ckptmon_backlog_checkpoints{{{_SITE}}}", "{{instance}}"),
        chart("Time to compare, 95th percentile", f"histogram_quantile(0.95, {durations})", "p95", "s"),
        chart(
            "Time since a full scan",
            f"time() - (ckptmon_last_scan_timestamp_seconds{{{_SITE}}} > 0)",
            "{{folder}}",
            "s",
        ),
        chart("Snapshots", f"ckptmon_snapshot_bytes{{{_SITE}}}", "{{instance}}", "bytes"),
        chart("Room for snapshots", f"ckptmon_snapshot_room_bytes{{{_SITE}}}", "{{instance}}", "bytes"),
        label_table(
            "Watched folders",
            f"max by (site, folder, mode) (ckptmon_unreadable_folders{{{_SITE}}}"
            f" * ignoring (mode) group_right () (ckptmon_watch_mode{{{_SITE}}} == 1))",
            "unreadable folders",
        ).span(8),
        label_table("Parts of the daemons", f"min by (site, part) (ckptmon_part_up{{{_SITE}}})", "works", "bool"),
        chart("Tensors that could not be read", f"ckptmon_unread_tensors{{{_SITE}}}", "{{stream}}").span(12),
    ]
    board = panels.board("ckptmon-overview", "All streams", "Every stream, and the daemons that watch them.")
    return _laid_out(board, {"Streams": now, _HISTORY: [panels.findings(queries.ALL_FINDINGS)], "Daemons": daemon})


def stream() -> Dashboard:
    def of(metric: str) -> str:
        return f"ckptmon_{metric}{{{_STREAM}}}"

    now = [
        number("Open findings", _open_findings(_STREAM), bands=_NONE_IS_GOOD),
        number("Step", of("last_step")),
        number("Since the last checkpoint", f"time() - {of('last_checkpoint_timestamp_seconds')}", "s"),
        number("Non-finite values", of("nonfinite_elements"), "short", _NONE_IS_GOOD),
        number("Relative change", of("relative_change_ratio"), "sci"),
        number("Changed elements", of("changed_elements"), "short"),
    ]
    marks = panels.named_values({queries.NON_FINITE: ("NaN/inf", "red")})
    history = [
        panels.findings(queries.STREAM_FINDINGS).height(6),
        panels.grid(
            "Layers by step", queries.HEAT_MAP, ("layer", "step", "change"), _DECADES, marks, "sci"
        ).description(
            f"The relative change of each layer's most changed tensor, in the last {queries.COLUMNS} steps up to the "
            "end of the time range. Each colour is a power of ten."
        ),
        panels.by_step("Relative change by step", queries.by_step("relative_change"), "relative_change"),
        panels.by_step("Norm of the weights by step", queries.by_step("new_norm"), "new_norm").span(12),
        panels.by_step("Largest weight by step", queries.by_step("max_abs"), "max_abs").span(12),
        panels.sql_table("Tensors of the latest diff, worst first", queries.LATEST_TENSORS),
        panels.sql_table("Checkpoints", queries.CHECKPOINTS),
    ]
    over_time = [
        chart("Relative change", of("relative_change_ratio"), "all tensors", "sci", log=True),
        chart("Largest change of an element", of("max_abs_diff"), "largest", "sci", log=True),
        chart("Cosine to the checkpoint before", of("cosine_similarity"), "cosine", "none"),
        chart("Norm of the weights", of("weights_norm"), "all tensors", "sci", log=True),
        chart("Largest weight", of("weights_max_abs"), "magnitude", "sci", log=True),
        chart("Tensors that could not be read", of("unread_tensors"), "unread"),
        chart("Tensors by kind of change", of("tensors"), "{{kind}}"),
        chart("Relative change by layer", of("layer_relative_change_ratio"), "{{layer}}", "sci", log=True)
        .span(16)
        .no_value("Set metrics.max_layers to see layers here"),
        chart("Gates passed", of("gate_passed"), "{{gate}}", "bool").span(24).height(5).no_value("No gate is set"),
    ]
    board = panels.board("ckptmon-stream", "Stream", "One stream: its findings, and which layers moved at which step.")
    board.with_variable(panels.menu("stream", f"ckptmon_checkpoints_total{{{_SITE}}}"))
    return _laid_out(
        board, {"Now": now, "Open findings by rule": _rule_tiles(), _HISTORY: history, "Over time": over_time}
    )


def federation() -> Dashboard:
    def of(metric: str) -> str:
        return f"ckptmon_{metric}{{{_FEDERATION}}}"

    def grid(title: str, cell: str, bands: Bands, names: Mapping[str, tuple[str, str]] | None = None) -> Any:
        named = panels.named_values(names) if names else None
        return panels.grid(title, queries.client_grid(cell), ("client", "round", "cell"), bands, named).description(
            f"The last {queries.COLUMNS} rounds up to the end of the time range, and up to {queries.MOST_CLIENTS} "
            "clients, the most flagged first."
        )

    now = [
        number("Round", of("federation_round")),
        number("Clients reporting", of("federation_clients_reporting")),
        number("Clients flagged", of("federation_clients_flagged"), bands=_NONE_IS_GOOD),
        number("Median update norm", of("federation_median_update_norm"), "sci").span(6),
        number("Unexplained share of the global step", of("federation_residual_ratio"), "percentunit").span(6),
    ]
    # A cell that holds the names of rules matches no mapping, and takes the base colour.
    verdicts = {"ok": ("ok", "green"), "waiting": ("waiting", "blue"), "absent": ("-", "transparent")}
    ratios: Bands = ((None, "transparent"), (0, "blue"), (1 / 3, "green"), (3, "orange"), (10, "red"))
    cosines: Bands = ((None, "transparent"), (-2, "red"), (-0.3, "orange"), (0.1, "green"))
    history = [
        grid("Clients by round", queries.VERDICT, ((None, "red"),), verdicts),
        panels.findings(queries.FEDERATION_FINDINGS).height(6),
        grid("Update norm over the round's median", "norm_ratio", ratios),
        grid("Cosine to the client's own recent updates", "own_cosine", cosines),
        panels.sql_table("Findings by rule", queries.findings_by_rule(rules_of("federation"))),
        panels.sql_table("Rounds", queries.ROUNDS),
    ]
    over_time = [
        chart("Update norm", of("client_update_norm"), "{{client}}", "sci", log=True),
        chart("Norm over the median", of("client_norm_ratio"), "{{client}}", log=True),
        chart("Weight in the global step", of("client_weight_ratio"), "{{client}}", "percentunit"),
        chart("Cosine to its own recent updates", of("client_own_cosine"), "{{client}}"),
        chart("Cosine to the last global step", of("client_global_cosine"), "{{client}}"),
        chart("Clients flagged", of("federation_clients_flagged"), "flagged"),
    ]
    board = panels.board("ckptmon-federation", "Federation", "One federation: which client went wrong, and when.")
    board.with_variable(panels.menu("federation", f"ckptmon_federation_round{{{_SITE}}}"))
    return _laid_out(board, {"Last judged round": now, _HISTORY: history, "Over time": over_time})
