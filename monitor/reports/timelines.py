"""What `history` shows: a stream's diffs and tensors by step, and a federation's clients by round."""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, TableClause, case, column, func, select, table

from monitor.diff.names import matches
from monitor.diff.results import DiffKind
from monitor.reports.queries import among
from monitor.store.database import Record
from monitor.store.schema import Moment, checkpoint, diff, stream, tensor, tensor_diff

Rows = Generator[Record, None, None]
"""Fetched as they are needed."""
KINDS = tuple(DiffKind)
"""By their stored numbers, which put changes of structure first."""
_BATCH = 2000

_d, _t, _r = diff.c, tensor.c, tensor_diff.c
_new, _old = checkpoint.alias("new_one"), checkpoint.alias("old_one")
_DIFFS = (
    diff.join(stream, stream.c.id == _d.stream_id)
    .join(_new, _new.c.id == _d.new_id)
    .outerjoin(_old, _old.c.id == _d.old_id)
)
_PLACE = (
    *(stream.c.site, stream.c.name.label("stream"), stream.c.client, _new.c.step, _d.id.label("diff_id")),
    *(_old.c.step.label("old_step"), _old.c.path.label("old_path"), _new.c.path.label("new_path"), _d.created_at),
)
_IN_ORDER = (stream.c.site, stream.c.name, _new.c.epoch, _new.c.step, _d.id)
_SIZES = ("l2_distance", "relative_change", "cosine_similarity")
_DIFF_ROWS = select(
    *_PLACE, *(_d[name] for name in (*KINDS, "total_changed_elements", "max_abs_diff", *_SIZES, "nonfinite_elements"))
).select_from(_DIFFS)
_TENSOR_ROWS = select(
    *_PLACE,
    *(_t.name.label("tensor"), _t.layer, case(dict(enumerate(map(str, KINDS))), value=_r.kind).label("kind")),
    *(_t[name] for name in ("old_shape", "new_shape", "old_dtype", "new_dtype")),
    *(_r[name] for name in ("max_abs_diff", "mean_abs_diff", "changed_elements", *_SIZES)),
    *(_r.nan_elements, _r.inf_elements, _t.note),
).select_from(_DIFFS.join(tensor_diff, _r.diff_id == _d.id).join(tensor, _t.id == _r.tensor_id))


def _view(name: str, columns: str, moment: str) -> TableClause:
    names = ("site", "stream", "client", "step", "federation", "round", *columns.split())
    return table(name, *map(column, names), column(moment, Moment))


_ROUNDS = _view("round_history", "clients flagged median_norm global_norm residual note", "judged_at")
_CLIENTS = _view(
    "client_history",
    "path state update_norm norm_ratio own_cosine nearest_client nearest_cosine global_cosine weight flags",
    "created_at",
)
TENSOR_COLUMNS, CLIENT_COLUMNS = _TENSOR_ROWS.selected_columns.keys(), _CLIENTS.columns.keys()


@dataclass(frozen=True, slots=True)
class Steps:
    """Both ends count. None leaves an end open."""

    first: int | None = None
    last: int | None = None

    def hold(self, step: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        after = [] if self.first is None else [step >= self.first]
        return after if self.last is None else [*after, step <= self.last]

    @property
    def from_start(self) -> bool:
        """Which end to keep where not all fit."""
        return self.first is not None and self.last is None


@dataclass(frozen=True, slots=True)
class Tensors:
    """Which per-tensor rows are wanted."""

    ids: Collection[int] | None = None
    kinds: Collection[DiffKind] = ()

    def hold(self) -> list[ColumnElement[bool]]:
        named = [] if self.ids is None else [among(_r.tensor_id, self.ids)]
        return [*named, among(_r.kind, map(KINDS.index, self.kinds))] if self.kinds else named


def _streamed(connection: Connection, query: Select[*tuple[Any, ...]]) -> Rows:
    with connection.execute(query.execution_options(yield_per=_BATCH)) as rows:
        yield from rows


def tensor_ids(connection: Connection, patterns: Sequence[str]) -> list[int]:
    """Of the tensors that a pattern names, as a glob or by their layer."""
    rows = _streamed(connection, select(_t.id, _t.name, _t.layer))
    return [row.id for row in rows if row.layer in patterns or matches(row.name, patterns)]


def diff_rows(connection: Connection, stream_ids: Collection[int], steps: Steps) -> Rows:
    query = _DIFF_ROWS.where(among(_d.stream_id, stream_ids), *steps.hold(_new.c.step))
    return _streamed(connection, query.order_by(*_IN_ORDER))


def tensor_rows(connection: Connection, stream_ids: Collection[int], steps: Steps, which: Tensors) -> Rows:
    query = _TENSOR_ROWS.where(among(_d.stream_id, stream_ids), *steps.hold(_new.c.step), *which.hold())
    return _streamed(connection, query.order_by(*_IN_ORDER, _t.name))


def saves(connection: Connection, stream_id: int, steps: Steps, which: Tensors) -> list[Record]:
    """The stream's diffs as they were recorded; with a filter, those that have such a row."""
    figures = _d.relative_change, _d.nonfinite_elements, _d.pruned, _d.added, _d.removed, _d.shape_changed
    query = (
        select(_d.id, _new.c.epoch, _new.c.step, _d.value_changed, *figures)
        .join_from(diff, _new, _new.c.id == _d.new_id)
        .where(_d.stream_id == stream_id, *steps.hold(_new.c.step))
    )
    if conditions := which.hold():
        query = query.where(select(_r.diff_id).where(_r.diff_id == _d.id, *conditions).exists())
    return list(connection.execute(query.order_by(_d.id)))


def cells(connection: Connection, diff_ids: Collection[int], which: Tensors) -> list[Record]:
    """The worst of each layer in each diff, or of each tensor where tensors were asked for."""
    name = _t.layer if which.ids is None else _t.name
    # A step counter's relative change would outshine the weights beside it.
    is_weight = ~(_t.new_dtype.contains("int") | (_t.new_dtype == "bool"))
    change = func.coalesce(func.max(case((is_weight, _r.relative_change))), func.max(_r.relative_change))
    query = (
        select(
            _r.diff_id,
            name.label("name"),
            func.min(_r.kind).label("kind"),
            change.label("relative_change"),
            *(func.max(_r[count]).label(count) for count in ("nan_elements", "inf_elements")),
        )
        .join_from(tensor_diff, tensor, _t.id == _r.tensor_id)
        .where(among(_r.diff_id, diff_ids), *which.hold())
    )
    return list(connection.execute(query.group_by(_r.diff_id, name)))


def _of(view: TableClause, which: ColumnElement[bool], steps: Steps) -> Select[*tuple[Any, ...]]:
    # By way of the streams, since federations at several sites can have one name.
    its_stream = (stream.c.site == view.c.site) & (stream.c.name == view.c.stream)
    return select(view).join_from(view, stream, its_stream).where(which, *steps.hold(view.c.round))


def round_rows(connection: Connection, federation_ids: Collection[int], steps: Steps) -> Rows:
    query = _of(_ROUNDS, among(stream.c.federation_id, federation_ids), steps)
    return _streamed(connection, query.order_by(stream.c.federation_id, _ROUNDS.c.round))


def client_rows(connection: Connection, stream_ids: Collection[int], steps: Steps) -> Rows:
    query = _of(_CLIENTS, among(stream.c.id, stream_ids), steps)
    return _streamed(connection, query.order_by(stream.c.federation_id, _CLIENTS.c.round, _CLIENTS.c.client))


def reported_rounds(connection: Connection, stream_ids: Collection[int], steps: Steps) -> list[int]:
    query = _of(_CLIENTS, among(stream.c.id, stream_ids), steps).with_only_columns(_CLIENTS.c.round)
    return list(connection.scalars(query.distinct()))


def next_report(connection: Connection, stream_ids: Collection[int], since: int) -> int | None:
    query = _of(_CLIENTS, among(stream.c.id, stream_ids), Steps(since))
    number: int | None = connection.scalar(query.with_only_columns(func.min(_CLIENTS.c.round)))
    return number
