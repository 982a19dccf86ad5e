"""The views of a run, of a tensor, and of two runs."""

import shlex
import time
from dataclasses import replace

from monitor.reports import findings, run, status
from monitor.reports.layer_map import Cell, LayerMap, MapRow, RowKind
from monitor.reports.lookup import NoSingleMatch, natural
from monitor.reports.records import Stream
from monitor.reports.scale import typical_range
from monitor.web.pages import run_figures
from monitor.web.pages.address import Address, View, of_run, of_stream, of_subject
from monitor.web.pages.context import Context, Page

_TENSOR_TABLE_ROWS, _MOST_CHOICES = 12, 200


def heading(context: Context, stream: Stream, address: Address) -> dict[str, object]:
    """The template values that every view of one stream has, with its findings."""
    rows = context.findings([stream.id], address)
    federation = context.federation_of(stream)
    return {
        "stream": stream,
        "state": status.state_of([stream], [row for row in rows if row.is_open], time.time()),
        "findings": rows,
        "incidents": findings.open_incidents(rows),
        "run_address": of_run(stream),
        "client_address": of_stream(stream) if stream.client is not None else None,
        "federation_address": of_subject(federation) if federation else None,
    }


def _timeline(context: Context, stream: Stream, address: Address) -> run.Timeline:
    return run.timeline(context.connection, stream, address.steps, context.findings([stream.id], address))


def _link(row: MapRow, address: Address) -> Address:
    if row.kind == RowKind.TENSOR:
        return address.but(view=View.TENSOR, layer=None, tensor=row.name)
    return address.but(layer=row.layer)


def run_view(context: Context, address: Address) -> Page:
    stream = context.stream(address.stream, address.site)
    timeline = _timeline(context, stream, address)
    drawn = run.heat_map(context.connection, timeline, address.layer, bool(address.more))
    links = [_link(row, address) for row in drawn.rows]
    last_good = run.last_good(context.connection, stream)
    values = {
        "timeline": timeline,
        "map": drawn,
        "can_show_more": not address.more and len(drawn.saves) < min(len(timeline.saves), run.MOST_MAP_COLUMNS),
        "links": list(zip(drawn.rows, links, strict=True)),
        "figure": run_figures.run_figure(timeline, drawn, links, address.layer) if timeline.saves else {},
        "legend": run_figures.legend([timeline], [drawn]),
        "has_still_parts": any(row.kind == RowKind.STILL_PART for row in drawn.rows),
        "unrecorded": run_figures.unrecorded_series(timeline),
        "uncompared": run.uncompared(context.connection, stream),
        "last_good": last_good,
        "restore_command": restore_command(context, stream, last_good.step) if last_good else None,
        "can_compare": any(_is_comparable(row, stream) for row in context.streams),
    }
    title = stream.name if address.layer is None else f"{address.layer} of {stream.name}"
    return Page("run.html", title, heading(context, stream, address) | values)


def restore_command(context: Context, stream: Stream, step: int | None, name_the_step: bool = False) -> str:
    options = ["--step", str(step)] if name_the_step else []
    options += [*(["--site", stream.site] if context.has_several_sites else []), *context.command_options]
    arguments = [stream.name, "restored" if step is None else f"restored-{step}"]
    words = [*options, "--", *arguments] if stream.name.startswith("-") else [*arguments, *options]
    return shlex.join(["ckptmon", "restore", *words])


def tensor_view(context: Context, address: Address) -> Page:
    stream = context.stream(address.stream, address.site)
    timeline, name = _timeline(context, stream, address), address.tensor or ""
    own_findings = [(save, row) for save, row in timeline.findings if name in (row.tensors or ())]
    rows = run.tensor_figures(context.connection, stream, timeline, name)
    values = {
        "timeline": timeline,
        "latest": rows[-1][1] if rows else None,
        "rows": [row for _, row in rows[-_TENSOR_TABLE_ROWS:]][::-1],
        "figure": run_figures.tensor_figure(replace(timeline, findings=own_findings), rows) if rows else {},
        "own_findings": [row for _, row in own_findings],
    }
    return Page("tensor.html", f"{name} of {stream.name}", heading(context, stream, address) | values)


def _is_comparable(row: Stream, stream: Stream) -> bool:
    """Runs are compared with runs, and a client with the others of its federation."""
    if stream.client is None:
        return row is not stream and row.client is None
    return row is not stream and row.federation_id == stream.federation_id


def compare_view(context: Context, address: Address) -> Page:
    stream = context.stream(address.stream, address.site)
    if address.other is None:
        wanted = (address.name or "").strip().casefold()
        rows = [row for row in context.streams if _is_comparable(row, stream) and wanted in row.name.casefold()]
        choices = [(row, address.but(name=None, other=row.name, other_site=row.site)) for row in rows[:_MOST_CHOICES]]
        values: dict[str, object] = {"choices": choices, "left_out": len(rows) - len(choices)}
        return Page("choose.html", f"Compare {stream.name}", heading(context, stream, address) | values)
    streams = [stream, context.stream(address.other, address.other_site)]
    timelines = [_timeline(context, stream, address), _timeline(context, streams[1], address.but(attempt=None))]
    if not all(timeline.saves for timeline in timelines):
        raise NoSingleMatch("one of the two runs has no compared checkpoint in these steps.")
    maps = run.heat_maps(context.connection, timelines, address.layer)
    pairs = run.layer_pairs(*maps)
    names = sorted((pair.name for pair in pairs[: run.MOST_MAP_ROWS]), key=natural)
    layer_of = {row.name: row.layer for drawn in maps for row in drawn.rows}
    maps = [_with_rows(drawn, names) for drawn in maps]
    scale = typical_range(change for drawn in maps for change in drawn.changes())
    links = [address.but(layer=layer_of[name]) if address.layer is None else None for name in names]
    figures = [run_figures.map_figure(*each, links, scale) for each in zip(timelines, maps, strict=True)]
    run_figures.share_first_axis(figures)
    values = {
        "sides": list(zip(streams, map(of_run, streams), figures, strict=True)),
        "pairs": pairs[: run.MOST_MAP_ROWS],
        "left_out": len(pairs) - len(names),
        "legend": run_figures.legend(timelines, maps),
        "is_sampled": any(len(drawn.saves) < len(each.saves) for drawn, each in zip(maps, timelines, strict=True)),
    }
    return Page("compare.html", f"{stream.name} and {streams[1].name}", heading(context, stream, address) | values)


def _with_rows(drawn: LayerMap, names: list[str]) -> LayerMap:
    """With exactly these rows, so that two maps line up."""
    known, width = {row.name: row for row in drawn.rows}, len(drawn.saves)
    absent = MapRow("", RowKind.LAYER, "", [Cell.ABSENT] * width, [None] * width)
    return replace(drawn, rows=[known.get(name) or replace(absent, name=name) for name in names])
