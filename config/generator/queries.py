"""The dashboards' SQL, and how a menu's choice enters a query as text."""

from collections.abc import Iterable
from typing import Any

from monitor.rules.rule import Rule

ALL = ".*"
"""The value of "All". In PromQL it also matches a series that has no such label."""
NON_FINITE = -1
"""Stands for NaN in the heat map, whose other values are never negative."""
COLUMNS = 30
MOST_CLIENTS = 100


def matcher(name: str) -> str:
    """For PromQL. Grafana's default escaping mishandles quotes; in a raw string only a backtick is special."""
    return f"{name}=~`${{{name}:regex}}`"


def _chosen(name: str) -> str:
    """For SQL. Grafana's `sqlstring` alters double quotes in some versions, and lets a name spell one of its macros."""
    return f"""(
    SELECT convert_from(string_agg(
      CASE WHEN length(m[1]) = 3 THEN decode(substr(m[1], 2), 'hex') ELSE convert_to(m[1], 'UTF8') END, '' ORDER BY n
    ), 'UTF8') FROM regexp_matches('${{{name}:percentencode}}', '%..|.', 'g') WITH ORDINALITY AS piece (m, n)
  )"""


_SITE = f"{_chosen('site')} IN ('{ALL}', site)"
_STREAM = f"{_SITE} AND stream = {_chosen('stream')}"
_FEDERATION = f"{_SITE} AND federation = {_chosen('federation')}"
# A resumed run makes a step again; the later diff counts.
_DIFFS = f"""SELECT DISTINCT ON (site, step) * FROM diff_history
  WHERE {_STREAM} AND old_path IS NOT NULL AND created_at <= $__timeTo()
  ORDER BY site, step, diff_id DESC"""


def _naturally(column: str) -> str:
    """Sorts layers.2 before layers.10."""
    numbers = f"ARRAY(SELECT m[1]::numeric FROM regexp_matches({column}, '[0-9]+', 'g') AS m)"
    return f"regexp_replace({column}, '[0-9]+', '', 'g'), {numbers}, {column}"


def _with_site(column: str, rows: str) -> str:
    """Two sites can use one name."""
    return f"CASE WHEN (SELECT count(DISTINCT site) FROM {rows}) > 1 THEN site || ': ' ELSE '' END || {column}"


def _findings(where: str) -> str:
    return f"""SELECT created_at AS time, site, stream, step, rule, severity,
  coalesce(resolution, 'open') AS state, last_good_step, message, finding_id
FROM finding_history
WHERE {where}
  AND (resolved_at IS NULL OR resolved_at >= $__timeFrom()) AND created_at <= $__timeTo()
ORDER BY resolved_at IS NOT NULL, finding_id DESC LIMIT 500"""


ALL_FINDINGS = _findings(_SITE)
STREAM_FINDINGS = _findings(_STREAM)
# By the streams' common start, since a client that has never reported is in no other view.
_OF_FEDERATION = f"""(site, CASE WHEN client IS NULL THEN substring(stream FROM '^(.*)/global$')
    ELSE left(stream, -length('/clients/' || client)) END) IN (
  SELECT site, left(stream, -length('/clients/' || client)) FROM client_history WHERE {_FEDERATION}
  UNION SELECT site, left(stream, -length('/global')) FROM round_history WHERE {_FEDERATION}
)"""
FEDERATION_FINDINGS = _findings(_OF_FEDERATION)


def findings_by_rule(rules: Iterable[Rule[Any]]) -> str:
    """A row for each rule of federations, also for those that have found nothing."""
    values = ",\n  ".join("('{}', '{}')".format(rule.name, rule.summary.replace("'", "''")) for rule in rules)
    return f"""SELECT rule, count(finding_id) FILTER (WHERE resolved_at IS NULL) AS open,
  count(finding_id) AS total, meaning
FROM (VALUES
  {values}
) AS rules (rule, meaning)
LEFT JOIN (SELECT * FROM finding_history WHERE {_OF_FEDERATION}) AS findings USING (rule)
GROUP BY rule, meaning ORDER BY open DESC, rule"""


# Grafana lays out a grid's rows and columns in the order that it meets them, so the empty cells are returned too.
HEAT_MAP = f"""WITH diffs AS (
  {_DIFFS}
), steps AS (
  SELECT step FROM diffs GROUP BY step ORDER BY max(diff_id) DESC LIMIT {COLUMNS}
), cells AS (
  SELECT site, layer, step, CASE WHEN max(nan_elements + inf_elements) > 0 THEN {NON_FINITE}
    ELSE max(relative_change) FILTER (WHERE new_dtype !~ '^(u?int|bool)') END AS change
  FROM tensor_history WHERE diff_id = ANY (ARRAY(SELECT diff_id FROM diffs JOIN steps USING (step)))
  GROUP BY site, layer, step
), layers AS (
  SELECT site, layer, row_number() OVER (ORDER BY site, {_naturally("layer")}) AS place
  FROM cells GROUP BY site, layer
)
SELECT {_with_site("layer", "layers")} AS layer, step, change
FROM layers CROSS JOIN steps LEFT JOIN cells USING (site, layer, step)
ORDER BY place, step"""


def by_step(column: str) -> str:
    return f"""SELECT step, site, {column} FROM (
  {_DIFFS}
) AS diffs ORDER BY step, site"""


LATEST_TENSORS = f"""SELECT site, step, tensor, kind, nan_elements + inf_elements AS non_finite, relative_change,
  max_abs_diff, changed_elements, new_norm, max_abs, new_shape, new_dtype
FROM tensor_history WHERE diff_id = ANY (ARRAY(
  SELECT max(diff_id) FROM diff_history WHERE {_STREAM} AND created_at <= $__timeTo() GROUP BY site
))
ORDER BY nan_elements + inf_elements > 0 IS TRUE DESC, kind IN ('value_changed', 'unchanged'),
  relative_change DESC NULLS LAST, tensor
LIMIT 100"""

CHECKPOINTS = f"""SELECT seen_at AS time, site, attempt, step, status, loss, unread_tensors, size_bytes, path, reason
FROM checkpoint_history WHERE {_STREAM} AND seen_at <= $__timeTo()
ORDER BY checkpoint_id DESC LIMIT 100"""


def client_grid(cell: str) -> str:
    return f"""WITH updates AS NOT MATERIALIZED (
  SELECT * FROM client_history WHERE {_FEDERATION} AND created_at <= $__timeTo()
), rounds AS (
  SELECT DISTINCT round FROM updates ORDER BY round DESC LIMIT {COLUMNS}
), cells AS (
  SELECT * FROM updates WHERE round >= (SELECT min(round) FROM rounds)
), clients AS (
  SELECT site, client, row_number() OVER (ORDER BY count(flags) DESC, site, {_naturally("client")}) AS place
  FROM cells GROUP BY site, client
)
SELECT {_with_site("client", "clients")} AS client, round, {cell} AS cell
FROM clients CROSS JOIN rounds LEFT JOIN cells USING (site, client, round)
WHERE place <= {MOST_CLIENTS}
ORDER BY place, round"""


VERDICT = """CASE WHEN flags IS NOT NULL THEN replace(flags, 'client_', '')
  WHEN state = 'judged' THEN 'ok' WHEN state IS NULL THEN 'absent' ELSE 'waiting' END"""

ROUNDS = f"""SELECT judged_at AS time, site, round, clients, flagged, median_norm, global_norm, residual, note
FROM round_history WHERE {_FEDERATION} AND judged_at <= $__timeTo()
ORDER BY round DESC, site LIMIT 100"""
