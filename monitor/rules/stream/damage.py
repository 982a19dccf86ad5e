"""Rules that prove damage from one save's values: `non_finite`, `zeroed`, `invalid_tensor` and `replicas_differ`."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monitor.diff.names import Role, is_buffer
from monitor.diff.results import DiffKind
from monitor.diff.tensor import Array
from monitor.rules.rule import CriticalTensorRuleSettings, Problem, RuleSettings, TensorRuleSettings, limit
from monitor.rules.stream.context import Context, StreamRule
from monitor.rules.stream.measures import listed, named_among, names_of, ranked
from monitor.rules.stream.optimizer import OPTIMIZER_SUBJECT, optimizer_damage
from monitor.util.text import counted, some_of


def _non_finite(context: Context, settings: CriticalTensorRuleSettings) -> Iterator[Problem]:
    table, counts = context.table, context.table.nonfinite
    hit, nans = counts > 0, 0
    if hit.any():
        hit &= context.watched(settings) & ~_is_constant_infinity(context)
    context.columns["hit"] = hit
    if hit.any():
        nans, infs = int(table.nan_elements[hit].sum()), int(table.inf_elements[hit].sum())
        is_new = np.isnan(table.changed_elements) | (table.nonfinite_changes >= counts)
        rows = ranked(hit, is_new, counts)
        amounts = " and ".join(f"{amount:,} {what}" for amount, what in ((nans, "NaN"), (infs, "infinite")) if amount)
        worst = listed(rows, lambda row: f"{table.names[row]} ({counts[row]:,})")
        worsened = bool(table.nonfinite_changes[rows[0]] > 0 and is_new[rows[0]])
        context.mark_explained(worsened)
        yield Problem(
            NON_FINITE.name,
            f"{amounts} value{'s' * (nans + infs > 1)} in {counted(len(rows), 'tensor')}: {worst}",
            subject="nan" if nans else "inf",
            covers=("inf",),
            worsened=worsened,
            tensors=names_of(table, rows),
            damages=True,
            measure="nonfinite_elements",
            value=nans + infs,
            limit=0,
        )
    was_hit = context.last_problem(NON_FINITE.name, OPTIMIZER_SUBJECT) is not None
    for problem in optimizer_damage(context.evidence.facts.optimizer, was_hit):
        # Where the weights are NaN, the optimizer's values add nothing.
        yield replace(problem, continued=bool(nans) and problem.lasting)


def _is_constant_infinity(context: Context) -> Array:
    """Infinities that a tensor has had since it was first seen, if it is no parameter and no running statistic."""
    table, roles = context.table, context.roles
    has_appeared = context.column("hit", bool) | (table.inf_elements > table.old_nonfinite_elements)
    has_appeared &= ~table.is_kind(DiffKind.ADDED)
    is_weight = ~roles.bookkeeping & (roles.named | roles.trained | roles.copy)
    constant = (table.inf_elements > 0) & (table.nan_elements == 0) & ~has_appeared & ~is_weight
    return named_among(table, constant & ~table.is_role(Role.OPTIMIZER), lambda name: not is_buffer(name))


NON_FINITE: StreamRule[CriticalTensorRuleSettings] = StreamRule(
    name="non_finite",
    settings=CriticalTensorRuleSettings,
    evaluate=_non_finite,
    judges_clients=True,
    summary="NaN or infinity in the weights",
    raised_when="Weights or optimizer state hold NaN or infinity, except a mask's constant one",
    runbook="""
        Training seldom recovers: stop it and resume. The tensors hit first point to the cause, often float16
        overflow, too high a rate or a bad batch. Keep a client's update out of the aggregate. Bad optimizer state
        spoils sound weights in one step.
        """,
)


class ZeroedSettings(CriticalTensorRuleSettings):
    underflow: float = limit(
        1e-20,
        "A vector whose values were all below this has decayed to zero, and was not wiped.",
        why="L2 decay takes a bias before BatchNorm there.",
    )


def _zeroed(context: Context, settings: ZeroedSettings) -> Iterator[Problem]:
    table, roles = context.table, context.roles
    if table.is_kind(DiffKind.REMOVED).all():
        yield Problem(ZEROED.name, "the checkpoint has no tensors", subject="empty", damages=True)
        return
    already, is_matrix = context.column("zero", bool), table.rank > 1
    if not (already | (table.new_norm == 0)).any():
        return
    had_values = (table.old_norm > 0) & (is_matrix | ~(table.old_max_abs < settings.underflow))
    zero = (table.new_norm == 0) & (had_values | already) & (table.nonfinite == 0) & (table.numel > 0)
    zero &= context.watched(settings) & ~table.is_role(Role.OPTIMIZER) & ~(roles.adapter & roles.is_merge)
    # Counters and statistics may be reset, and a lone scale may rest at a clamp. Integer matrices are quantised.
    is_weight = roles.trained | roles.copy | (roles.named & ~roles.bookkeeping) | (table.is_integral & is_matrix)
    is_sure = zero & is_weight & (table.numel > 1)
    zero = is_sure | (zero & ~roles.bookkeeping & is_sure.any())
    context.columns["zero"] = zero
    context.mark_explained(zero | (zero != already).any())
    if zero.any():
        rows = ranked(zero, table.old_norm)
        names = listed(rows, table.bare_names.__getitem__)
        yield Problem(
            ZEROED.name,
            f"all zeros in {counted(len(rows), 'tensor')} that had values: {names}",
            worsened=bool((zero & ~already).any()),
            tensors=names_of(table, rows),
            damages=True,
            measure="new_norm",
            value=0,
            usual=table.old_norm[rows[0]] or None,
        )


ZEROED: StreamRule[ZeroedSettings] = StreamRule(
    name="zeroed",
    settings=ZeroedSettings,
    evaluate=_zeroed,
    summary="Weights have turned to zeros",
    raised_when="A weight turns to zeros, or there are no tensors",
    runbook="""
        Suspect the save first: a file sized but never filled, or shards (ZeRO-3, FSDP) not gathered. Then resume.
        List tensors that you reset in `rules.zeroed.exclude`.
        """,
)

_VARIANCE = re.compile(r"(?:running|moving)_var(?:iance)?\b|batch_normalization.*/vars/3$|batch_stats.*[./]var$")
_WEIGHT = re.compile(r"(?:^|[./_])(?:weight|kernel|embedding|embeddings|gamma)(?:_[gv]|:0)?$")
"""Biases are left out: some layers store an empty one in place of none."""


def _invalid_tensor(context: Context, settings: TensorRuleSettings) -> Iterator[Problem]:
    table, watched = context.table, context.watched(settings)
    negative = named_among(table, watched & (table.min_value < 0), _VARIANCE.search)
    if negative.any():
        rows = ranked(negative, -table.min_value)
        where = listed(rows, lambda row: f"{table.names[row]} ({table.min_value[row]:.3g})")
        yield Problem(
            INVALID_TENSOR.name,
            f"a negative running variance, which gives NaN in evaluation, in {counted(len(rows), 'tensor')}: {where}",
            subject="variance",
            worsened=bool((negative & ~context.column("negative", bool)).any()),
            tensors=names_of(table, rows),
            severity="critical",
            damages=True,
            measure="min_value",
            value=table.min_value[rows[0]],
            limit=0,
        )
    context.columns["negative"], was_empty = negative, context.column("empty", bool)
    if not (was_empty | (table.numel == 0)).any():
        return
    empty = watched & (table.numel == 0) & ~table.is_kind(DiffKind.REMOVED) & table.is_role(Role.WEIGHT)
    empty &= ~(context.roles.adapter & (table.rank > 1))  # AdaLoRA prunes down to rank 0
    had_values = table.per_form(lambda form: 0 not in (form.old_shape or (0,)), bool) & context.roles.named
    empty = (empty & (had_values | was_empty)) | named_among(table, empty, _WEIGHT.search)
    context.mark_explained(empty | was_empty)
    context.columns["empty"] = empty
    if empty.any():
        rows = np.flatnonzero(empty)
        yield Problem(
            INVALID_TENSOR.name,
            f"no elements in {counted(len(rows), 'weight tensor')}, so the checkpoint will not load: "
            + listed(rows, table.names.__getitem__),
            subject="empty",
            worsened=bool((empty & ~was_empty).any()),
            tensors=names_of(table, rows),
            damages=True,
            measure="elements",
            value=0,
        )


INVALID_TENSOR: StreamRule[TensorRuleSettings] = StreamRule(
    name="invalid_tensor",
    settings=TensorRuleSettings,
    evaluate=_invalid_tensor,
    judges_clients=True,
    summary="A tensor is empty, or a running variance is negative",
    raised_when="A running variance is negative (critical), or a weight has no elements",
    runbook="""
        A negative running variance gives NaN only in evaluation. Usually server momentum, privacy noise or a merge's
        extrapolation has reached BatchNorm's buffers: average them plainly.

        An empty weight will not load: FSDP or ZeRO-3 saved without gathering. Fix the save while the job still holds
        the weights.
        """,
)


def _replicas_differ(context: Context, settings: RuleSettings) -> Iterator[Problem]:
    """A tensor is a replica if its placement says so, or if it changed between two saves in which all ranks agreed.

    Agreement alone proves nothing: the parts of a split bias are all zero until training starts.
    """
    report, state = context.evidence.replicas, context.state
    if report is None:
        state.clear()
        return
    digests: dict[str, str] = state.get("digests", {})
    present = report.identical.keys() | {found.name for found in report.differing}
    trained = {name for name, digest in report.identical.items() if digests.get(name, digest) != digest}
    replicas = (set(state.get("replicas", ())) | trained) & present
    apart = [found for found in report.differing if found.declared or found.name in replicas]
    apart.sort(key=lambda found: -found.difference)
    names, before = list(dict.fromkeys(found.name for found in apart)), set(state.get("differing", ()))
    state.update(
        digests={name: digest for name, digest in report.identical.items() if name not in replicas},
        replicas=sorted(replicas),
        differing=names,
        since=state["since"] if before and names else context.evidence.step,
    )
    if apart:
        worst = apart[0]
        others = f" So do {counted(len(names) - 1, 'more tensor')}: {some_of(names[1:])}." if len(names) > 1 else ""
        why = "its placement says that they are replicas" if worst.declared else "they were identical while it trained"
        yield Problem(
            REPLICAS_DIFFER.name,
            f"Since step {state['since']}, the ranks' copies of {worst.name} differ: {some_of(worst.ranks)} against "
            f"{worst.reference}, by at least {worst.difference:.3g}, although {why}.{others}",
            worsened=not before.issuperset(names),
            tensors=tuple(names),
            damages=True,
            measure="difference between ranks",
            value=worst.difference,
            limit=0,
        )


REPLICAS_DIFFER: StreamRule[RuleSettings] = StreamRule(
    name="replicas_differ",
    settings=RuleSettings,
    evaluate=_replicas_differ,
    summary="Ranks disagree about a tensor that each holds a copy of",
    raised_when="The ranks' copies of a tensor differ, although they are placed as replicas or were identical so far",
    runbook="""
        The ranks train different models. The loss rarely shows it, but a merge keeps one copy. Check that the named
        gradients are reduced across ranks (usually layer norms under sequence parallelism), and that all ranks clip,
        scale and skip alike. If it is always one rank, suspect its device. Resume, or copy one rank's values to the
        others.
        """,
)
