"""The text of each generated file."""

import json
from pathlib import Path
from typing import Any

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import alerting, expr, prometheus

from config.generator import dashboards
from config.generator.alerts import GROUPS, Alert
from config.generator.panels import PROMETHEUS_UID

CONFIG = Path(__file__).parent.parent
_NOTICE = "# Made by `python -m config.generator` from config/generator/alerts.py.\n"


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def generated() -> dict[str, str]:
    """By path under config/."""
    for_prometheus = [{"name": name, "rules": list(map(_prometheus_rule, rules))} for name, rules in GROUPS.items()]
    for_grafana = [
        {"orgId": 1, "name": name, "folder": "ckptmon", "interval": "30s", "rules": list(map(_grafana_rule, rules))}
        for name, rules in GROUPS.items()
    ]
    files = {
        "prometheus/ckptmon.rules.yml": _yaml({"groups": for_prometheus}),
        "grafana/provisioning/alerting/ckptmon.yml": _yaml({"apiVersion": 1, "groups": for_grafana}),
    }
    for make in (dashboards.overview, dashboards.stream, dashboards.federation):
        board = make().build()
        for number, panel in enumerate(board.panels or (), 1):
            panel.id_val = number
        files[f"grafana/dashboards/{board.uid}.json"] = JSONEncoder(sort_keys=True, indent=2).encode(board) + "\n"
    return files


def _yaml(content: object) -> str:
    plain = json.loads(JSONEncoder().encode(content))
    return _NOTICE + yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=400)


def _prometheus_rule(alert: Alert) -> dict[str, object]:
    labels = {"labels": alert.labels} if alert.labels else {}
    waits = {} if alert.pending == "0s" else {"for": alert.pending}
    return {"alert": alert.name, "expr": alert.expression, **waits, **labels, "annotations": alert.annotations}


def _grafana_rule(alert: Alert) -> dict[str, object]:
    # Prometheus fires for each series, and Grafana for each that is not 0: `group` makes them all 1. It also drops the
    # metric's name, which Grafana would count as part of an alert's identity.
    series = prometheus.Dataquery(f"group without () (\n{alert.expression}\n)", True, False, ref_id="A")
    condition = expr.TypeMath(expression="$A > 0", ref_id="B")
    return {
        "uid": alert.name,
        "title": alert.name,
        "condition": "B",
        "data": [
            alerting.Query(PROMETHEUS_UID, series, ref_id="A", relative_time_range=alerting.RelativeTimeRange(600, 0)),
            alerting.Query("__expr__", condition, ref_id="B", relative_time_range=alerting.RelativeTimeRange(0, 0)),
        ],
        "noDataState": "OK",
        # One rule tells that Prometheus is away, not all of them.
        "execErrState": "Error" if alert.name == "CkptmonNotScraped" else "KeepLast",
        "for": alert.pending,
        "labels": alert.labels,
        "annotations": alert.annotations,
    }
