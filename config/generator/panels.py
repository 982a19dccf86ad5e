"""The few kinds of panel and menu that the dashboards are made of, built with Grafana Labs' SDK."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common as parts
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table, timeseries, trend
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.runtime import UnknownDataquery
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from config.generator.queries import ALL

PROMETHEUS_UID = "ckptmon-prometheus"
_PROMETHEUS = model.DataSourceRef("prometheus", "${prometheus}")
_POSTGRES = model.DataSourceRef("grafana-postgresql-datasource", "${postgres}")
_COLOURED = common.TableColoredBackgroundCellOptions(common.TableCellBackgroundDisplayMode.BASIC)
_WIDTHS = {"time": 170, "step": 80, "rule": 170, "severity": 90, "state": 120, "finding_id": 90, "site": 110}

_Panel = TypeVar("_Panel", stat.Panel, timeseries.Panel)
Bands = Sequence[tuple[float | None, str]]
"""Colours, each with the value that it starts at. The first starts at None."""


@dataclass(frozen=True)
class _Sql(Builder[Dataquery]):
    """The SDK has no model of a SQL query."""

    text: str

    def build(self) -> UnknownDataquery:
        return UnknownDataquery(
            {"refId": "A", "editorMode": "code", "format": "table", "rawQuery": True, "rawSql": self.text}
        )


def board(uid: str, title: str, description: str) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("ckptmon").type(model.DashboardLinkType.DASHBOARDS).tags(["ckptmon"])
    made = dashboard.Dashboard(f"ckptmon / {title}").uid(uid).description(description).tags(["ckptmon"])
    made.time("now-24h", "now").refresh("1m").tooltip(model.DashboardCursorSync.CROSSHAIR)
    made.link(others.keep_time(True).include_vars(True))
    for name, source in (("prometheus", _PROMETHEUS), ("postgres", _POSTGRES)):
        ours = model.VariableOption(text=f"ckptmon-{name}", value=f"ckptmon-{name}")
        made.with_variable(
            dashboard.DatasourceVariable(name).label(name.title()).type(str(source.type_val)).current(ours)
        )
    everywhere = model.VariableOption(text="All", value="$__all")
    return made.with_variable(menu("site", 'up{job="ckptmon"}').include_all(True).all_value(ALL).current(everywhere))


def menu(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.title())
        .datasource(_PROMETHEUS)
        .query(f"label_values({series}, {label})")
        .regex("/^[^`]*$/")  # a backtick would end the raw string that the name goes into
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def _thresholds(bands: Bands) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(start, colour) for start, colour in bands]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _properties(values: Mapping[str, Any]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(key, value) for key, value in values.items()]


def named_values(names: Mapping[Any, tuple[str, str]]) -> model.ValueMap:
    """A text and a colour for each value."""
    return model.ValueMap({str(key): model.ValueMappingResult(*shown) for key, shown in names.items()})


def _with_decimals(panel: _Panel, unit: str) -> _Panel:
    """Grafana's scientific notation needs to be told how many digits to show."""
    return panel.decimals(2) if unit == "sci" else panel


def number(title: str, expression: str, unit: str = "none", bands: Bands = ((None, "text"),)) -> stat.Panel:
    query = prometheus.Dataquery().ref_id("A").expr(expression).legend_format("{{site}}").instant()
    panel = stat.Panel().title(title).datasource(_PROMETHEUS).with_target(query).span(4).height(4).unit(unit)
    panel.reduce_options(parts.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(common.BigValueGraphMode.NONE)
    return _with_decimals(panel, unit).thresholds(_thresholds(bands))


def chart(title: str, expression: str, legend: str, unit: str = "short", log: bool = False) -> timeseries.Panel:
    query = prometheus.Dataquery().ref_id("A").expr(expression).legend_format(f"{{{{site}}}} {legend}".strip()).range()
    panel = timeseries.Panel().title(title).datasource(_PROMETHEUS).with_target(query).span(8).height(8).unit(unit)
    panel.line_interpolation(common.LineInterpolation.STEP_AFTER).legend(parts.VizLegendOptions().show_legend(True))
    if log:
        panel.scale_distribution(parts.ScaleDistributionConfig().type(common.ScaleDistribution.LOG).log(10))
    return _with_decimals(panel, unit)


def _table(title: str, height: int) -> table.Panel:
    return table.Panel().title(title).span(24).height(height).cell_height(common.TableCellHeight.SM)


def label_table(title: str, expression: str, value: str, unit: str = "none") -> table.Panel:
    """A row for each series, with its labels."""
    query = prometheus.Dataquery().ref_id("A").expr(expression).format(PromQueryFormat.TABLE).instant()
    tidy = model.DataTransformerConfig(
        "organize", options={"excludeByName": {"Time": True}, "renameByName": {"Value": value}}
    )
    panel = _table(title, 8).span(12).datasource(_PROMETHEUS).with_target(query).with_transformation(tidy)
    return panel.filterable(True).override_by_name(value, _properties({"unit": unit}))


def sql_table(title: str, sql: str) -> table.Panel:
    panel = _table(title, 9).datasource(_POSTGRES).with_target(_Sql(sql)).filterable(True).inspect(True)
    for column, width in _WIDTHS.items():
        panel.override_by_name(column, _properties({"custom.width": width}))
    return panel


def linked_to_streams(panel: table.Panel) -> table.Panel:
    url = (
        "/d/ckptmon-stream?var-stream=${__value.raw:percentencode}"
        "&${site:queryparam}&${prometheus:queryparam}&${postgres:queryparam}&${__url_time_range}"
    )
    return panel.override_by_name("stream", _properties({"links": [{"title": "Show this stream", "url": url}]}))


def findings(sql: str) -> table.Panel:
    colours = {"critical": "red", "warning": "orange", "info": "blue"}
    severities = named_values({name: (name, colour) for name, colour in colours.items()})
    panel = sql_table("Findings", sql).no_value("-")
    panel.description("Those that were open in the time range, open ones first. `ckptmon ack` takes the finding_id.")
    panel.override_by_name("severity", _properties({"mappings": [severities], "custom.cellOptions": _COLOURED}))
    wrapped = {"custom.minWidth": 500, "custom.cellOptions": common.TableAutoCellOptions(wrap_text=True)}
    return linked_to_streams(panel.override_by_name("message", _properties(wrapped)))


def _pivot(row: str, column: str, value: str) -> model.DataTransformerConfig:
    options = {"rowField": row, "columnField": column, "valueField": value, "emptyValue": "null"}
    return model.DataTransformerConfig("groupingToMatrix", options=options)


def grid(
    title: str, sql: str, fields: tuple[str, str, str], bands: Bands, names: model.ValueMap | None, unit: str = "none"
) -> table.Panel:
    """A table of coloured cells: Grafana's own heat map needs time on its x axis. `fields` is row, column, cell."""
    cells = {
        "custom.cellOptions": _COLOURED,
        "custom.align": "center",
        "custom.minWidth": 72,
        "color": model.FieldColor(model.FieldColorModeId.THRESHOLDS),
        "thresholds": _thresholds(bands).build(),
        "mappings": [names] if names else [],
        "unit": unit,
        "decimals": 1 if unit == "sci" else 2,
    }
    panel = _table(title, 12).datasource(_POSTGRES).with_target(_Sql(sql)).with_transformation(_pivot(*fields))
    return panel.min_width(220).override_by_regexp("/^-?[0-9]+$/", _properties(cells))


def by_step(title: str, sql: str, value: str) -> trend.Panel:
    """A line for each site."""
    panel = trend.Panel().title(title).datasource(_POSTGRES).with_target(_Sql(sql)).span(24).height(8)
    panel.legend(parts.VizLegendOptions().show_legend(True)).span_nulls(True)
    return panel.with_transformation(_pivot("step", "site", value))
