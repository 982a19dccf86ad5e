"""A save agrees with itself and with its base: `inconsistent_save`, `counts_disagree` and `base_not_loaded`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from monitor.diff.names import is_fused_experts, may_be_tokens
from monitor.diff.results import DiffKind
from monitor.diff.table import is_unknown
from monitor.diff.tensor import Array
from monitor.rules.rule import Problem, TensorRuleSettings, limit
from monitor.rules.stream.checks import HEAD, STREAM_RULES, named, one_cause, rate_of, steps_taken, streak
from monitor.rules.stream.context import NO_USABLE_WEIGHTS, Context, StreamRule, signals
from monitor.rules.stream.measures import FLOAT16_MAX, STACK, by_module, median, named_among, names_of, ranked
from monitor.util.text import counted, some_of

_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d{1,6})\.(.+)")
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,6})\.(.+)")
_EMBEDDING = re.compile(r"(?:embed_tokens|wte|word_embeddings|embed_in|tok_embeddings)\.weight$")
_LORA = re.compile(r"lora[._]?(?:(?P<b>b|up)|a|down)(?![a-z0-9])", re.IGNORECASE)
_WRAPPED = re.compile(
    r"^(?!base_model\.model\.)|^(?:base_model\.model\.){2}|^base_model\.model\.module\.|_orig_mod\.|_wrapped_module\."
    r"|lora_[AB]\.\w+\.weight$"
)
_LISTED, _MOST_SOUGHT = 16, 1000
_LAYOUT = ("layers", "experts", "parts", "vocabulary", "head", "adapter names")
_Siblings = dict[str, dict[int, dict[str, int]]]
"""For each numbered list of modules, the parts of each member, with their rows."""


class InconsistentSettings(TensorRuleSettings):
    adapter_steps: int = limit(
        5, "From this step on, an adapter must have left zero.", why="A warm-up begins at a rate of zero.", ge=1
    )
    new_zeros: float = limit(
        0.2,
        "Where the trainer saves NaN as 0, this share of a matrix must not turn to zeros at once.",
        why="Training sets hardly any value to zero.",
        le=1,
    )
    mask_share: float = limit(
        0.125, "A tensor with this share at float16's limit is a mask.", why="An overflow hits a few values.", le=1
    )
    equal_experts: float = limit(
        0.67, "This share of the experts' matrices must be equal.", why="They may share one of three.", lt=1
    )
    only_decay: float = limit(
        0.99,
        "Experts that move against their weights by this cosine only decay.",
        why="That leaves equal ones equal.",
        lt=1,
    )


def _contradiction(context: Context, subject: str, message: str, rows: Iterable[int] = (), **more: Any) -> Problem:
    tensors = names_of(context.table, np.fromiter(rows, np.intp))
    return Problem(INCONSISTENT_SAVE.name, message, subject=subject, tensors=tensors, damages=True, **more)


def _layout(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    """The names and shapes against the configuration. They are looked at again only when either has changed."""
    table, facts = context.table, context.evidence.facts
    declared = ascii((facts.config, facts.adapter_config))
    is_same = table.is_kind(DiffKind.UNCHANGED, DiffKind.VALUE_CHANGED).all()
    if is_same and (context.state.get("declared") == declared or not facts.files):
        yield from filter(None, (context.last_problem(INCONSISTENT_SAVE.name, subject) for subject in _LAYOUT))
        return
    context.state["declared"], there = declared, ~table.is_kind(DiffKind.REMOVED)
    if facts.adapter_config:
        yield from _adapter_names(context, there & context.watched(settings))
    elif facts.config and not context.roles.adapter.any():
        config = {key.removeprefix("text_config."): value for key, value in sorted(facts.config.items())}
        layers, experts = (_siblings(context, there, pattern) for pattern in (_LAYER, _EXPERT))
        problems = [*_layers(context, config, layers), *_experts(context, config, experts)]
        yield from problems or _parts(context, experts | layers if _is_transformer(config) else experts)
        yield from _vocabulary(context, config, there)


def _declared(config: Mapping[str, Any], *keys: str) -> int:
    return min((count for key in keys if type(count := config.get(key)) is int and count > 0), default=0)


def _is_transformer(config: Mapping[str, Any]) -> bool:
    """Other models count their layers in many ways, and ALBERT shares its."""
    return bool(_declared(config, "num_attention_heads", "n_head", "n_heads", "num_heads")) and (
        "num_hidden_groups" not in config and "depths" not in config
    )


def _siblings(context: Context, there: Array, pattern: re.Pattern[str]) -> _Siblings:
    lists: _Siblings = defaultdict(lambda: defaultdict(dict))
    for row in np.flatnonzero(there).tolist():
        if found := pattern.match(context.table.bare_names[row]):
            name, number, part = found.groups()
            lists[name][int(number)][part] = row
    return lists


def _absent(members: Iterable[int], count: int) -> str:
    present = set(members)
    absent = [str(number) for number in range(min(count, len(present) + _MOST_SOUGHT)) if number not in present]
    return some_of(absent, _LISTED)


def _layers(context: Context, config: Mapping[str, Any], lists: _Siblings) -> Iterator[Problem]:
    declared = _declared(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if _is_transformer(config) and 0 < (count := sum(map(len, lists.values()))) < declared:
        name = max(lists, key=lambda each: len(lists[each]))
        message = (
            f"config.json declares {declared:,} layers, but {name} lacks {_absent(lists[name], declared)}; a loader "
            "fills them with random values. Was only one pipeline stage or one shard saved?"
        )
        yield _contradiction(context, "layers", message, measure="layers", value=count, limit=declared)


def _experts(context: Context, config: Mapping[str, Any], lists: _Siblings) -> Iterator[Problem]:
    table, declared = context.table, _declared(config, "num_local_experts", "num_experts", "n_routed_experts")
    short = {name: list(members) for name, members in lists.items() if len(members) < declared}
    rows = [row for name in short for parts in lists[name].values() for row in parts.values()]
    stacks = table.per_form(
        lambda form: len(form.new_shape or ()) == STACK and declared not in (form.new_shape or ()), bool
    )
    stacks = named_among(table, stacks & (table.row_count < declared), is_fused_experts)
    short |= {table.names[row]: list(range(table.row_count[row])) for row in np.flatnonzero(stacks).tolist()}
    if short:
        places = some_of([f"{name} lacks {_absent(members, declared)}" for name, members in short.items()], 2)
        message = f"config.json declares {declared:,} experts, but {places}. Were only one rank's experts saved?"
        least, rows = min(map(len, short.values())), [*rows, *np.flatnonzero(stacks)]
        yield _contradiction(context, "experts", message, rows, measure="experts", value=least, limit=declared)


def _parts(context: Context, lists: _Siblings) -> Iterator[Problem]:
    """One member lacks a matrix that all its siblings have. A first layer may, and hybrids have several kinds."""
    lacking, is_matrix = list[str](), context.table.rank > 1
    for name, members in lists.items():
        number = min(members, key=lambda each: len(members[each]))
        first, *others = [parts for each, parts in members.items() if each != number] or [{}]
        if (number or name.endswith("experts")) and all(parts.keys() == first.keys() for parts in others):
            absent = [part for part, row in first.items() if part not in members[number] and is_matrix[row]]
            if members[number].keys() < first.keys():
                lacking += [f"{name}.{number}.{part}" for part in absent if "bias" not in part]
    if lacking:
        message = f"the save lacks {some_of(lacking)}, which all siblings have; a loader leaves them random"
        yield replace(_contradiction(context, "parts", message), tensors=tuple(lacking))


def _is_generative(config: Mapping[str, Any]) -> bool:
    return re.search("ForCausalLM|LMHeadModel", str(config.get("architectures"))) is not None


def _vocabulary(context: Context, config: Mapping[str, Any], there: Array) -> Iterator[Problem]:
    table, tokens = context.table, _declared(config, "vocab_size")
    embeddings = np.flatnonzero(named_among(table, there & (table.rank == 2), _EMBEDDING.search))
    if not (tokens and len(embeddings)):
        return
    fitting = there & table.per_form(
        lambda form: len(form.new_shape or ()) > 1 and tokens in (form.new_shape or ()), bool
    )
    name, rows = table.names[embeddings[0]], int(table.row_count[embeddings[0]])
    if not fitting.any() and not any(key.endswith("vocab_size") and size == rows for key, size in config.items()):
        message = (
            f"config.json declares {tokens:,} tokens, but {name} has {rows:,} rows, so the save will not load. "
            "Was the table resized without the configuration, or saved as one rank's shard?"
        )
        yield _contradiction(context, "vocabulary", message, embeddings, measure="rows", value=rows, limit=tokens)
    elif config.get("tie_word_embeddings") is False and _is_generative(config):
        is_alone = fitting.sum() == 1 and fitting[embeddings[0]]
        if is_alone and not named_among(table, there, re.compile("head|output|embed_out").search).any():
            message = (
                f"config.json says that the head is not tied to {name}, but no lm_head is saved; it loads as noise"
            )
            yield _contradiction(context, "head", message, embeddings)


def _adapter_names(context: Context, there: Array) -> Iterator[Problem]:
    """PEFT's loader passes over names that it does not expect, and leaves the adapter as it was initialised."""
    table, facts = context.table, context.evidence.facts
    is_only_model = not any(re.search(r"(?:^|/)(?:pytorch_)?model[.-]|model_states", name) for name in facts.files)
    is_pefts = facts.adapter_config.get("peft_type") == "LORA" and any("adapter_model." in x for x in facts.files)
    parts = named_among(table, there & context.roles.adapter, _LORA.search)
    if not (is_pefts and is_only_model and parts.any()):
        return
    names = set(table.names_where(parts))
    halves = ((".lora_A.", ".lora_B."), (".lora_B.", ".lora_A."))
    alone = named_among(table, parts, lambda name: any(name.replace(*each) not in names for each in halves))
    if (odd := alone | named_among(table, parts, _WRAPPED.search)).any():
        rows = np.flatnonzero(odd)
        cause = "Its other half is not saved" if alone.any() else "Unwrap the model (compile, DDP, FSDP, a second PEFT)"
        message = f"PEFT will not load {counted(len(rows), 'adapter tensor')}, such as {table.names[rows[0]]}. {cause}"
        yield _contradiction(context, "adapter names", message, rows)


def _empty_adapter(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    table, steps = context.table, steps_taken(context)
    ups = named(context, "lora_b", lambda name: (found := _LORA.search(name)) and found["b"])
    ups &= context.watched(settings) & ~context.frozen & (table.numel > 0) & ~table.is_kind(DiffKind.REMOVED)
    if steps is None:  # without its configuration, the number in a file's name may count anything
        steps = context.evidence.step if context.evidence.facts.adapter_config else 0
    if not (steps >= settings.adapter_steps and ups.any() and (table.new_norm[ups] == 0).all()):
        return
    # In a whole model, an adapter at zero may just have been merged.
    is_alone = not (context.roles.matrices & ~context.roles.adapter & ~named(context, "tokens", may_be_tokens)).any()
    is_alone = is_alone or bool(context.evidence.facts.adapter_config)
    if is_alone and not context.has_found("zeroed"):
        message = (
            f"the adapter changes nothing, since every lora_B is all zeros: {by_module(table, ups)}. "
            "It gets no gradient, or other tensors are saved than were trained, as under ZeRO-3 or FSDP"
        )
        yield _contradiction(context, "adapter", message, np.flatnonzero(ups), measure="new_norm", value=0)


def _unsaved(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    """An adapter's file holds only what trains, so it must hold all that the optimizer does."""
    table, report = context.table, context.evidence.facts.optimizer
    if not (report and report.files == 1 and context.evidence.facts.adapter_config and context.roles.adapter.any()):
        return
    there, trained = ~table.is_kind(DiffKind.REMOVED), sum(group.with_state for group in report.groups)
    if trained > there.sum() and report.elements > 2 * table.numel[there].sum():
        message = (
            f"the optimizer trains {trained:,} tensors, but only {there.sum():,} are saved. If the others are a new "
            "head or new tokens, set PEFT's task_type or modules_to_save"
        )
        yield _contradiction(context, "unsaved", message, measure="tensors", value=there.sum(), limit=trained)


def _ties(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    table, config = context.table, context.evidence.facts.config
    if config.get("tie_word_embeddings") is not True:
        return
    there = context.watched(settings) & (table.std > 0) & (table.nonfinite == 0)
    heads = np.flatnonzero(there & named(context, "lm_head", lambda name: name.endswith("lm_head.weight")))
    tables = np.flatnonzero(there & named(context, "embedding", _EMBEDDING.search))
    if len(heads) != 1 or len(tables) != 1 or table.form[heads[0]] != table.form[tables[0]]:
        return
    head, embedding = heads[0], tables[0]
    if not np.isnan(table.twin[head]):
        context.state["was_tied"] = True
    elif context.state.get("was_tied") or _is_generative(config):
        message = (
            f"config.json ties {table.names[head]} to {table.names[embedding]}, but they differ, and a loader may keep "
            "only one. Wrapping, resizing or moving the model has broken the tie: call tie_weights() after it"
        )
        yield _contradiction(context, "tie", message, (head, embedding))


def _copies(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    for copy in [each for each in context.evidence.facts.second_copies if each.differing][:1]:
        message = (
            f"{copy.file} and {copy.of} differ in {counted(copy.differing, 'tensor')}, and a loader takes one without "
            "a word. One is left from an earlier attempt: delete it"
        )
        problem = _contradiction(context, "copies", message, measure="difference", value=copy.relative_change, limit=0)
        yield replace(problem, tensors=copy.tensors)


def _identical_experts(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    """Experts that are made from one dense layer begin equal, but cannot stay so while they train."""
    table = context.table
    if not ((table.twin >= 0) | (table.identical_rows > 0)).any():
        return
    training = context.roles.matrices & ~context.roles.adapter & context.watched(settings) & (table.relative_change > 0)
    training &= ~(table.update_cosine < -settings.only_decay)
    single = training & named(context, "expert", _EXPERT.match)
    same = single & ~np.isnan(table.twin)
    same &= same.sum() > settings.equal_experts * single.sum()
    same |= named_among(table, training & (table.rank == STACK) & (table.identical_rows > 0), is_fused_experts)
    if same.any():
        message = (
            f"experts train but are equal to the bit: {by_module(table, same)}. "
            "They share one module, or one rank's experts were saved under all names"
        )
        yield _contradiction(context, "identical experts", message, np.flatnonzero(same), saves_ago=1)


def _hidden_overflow(context: Context, settings: InconsistentSettings) -> Iterator[Problem]:
    table = context.table
    if not (table.is_saturated.any() or context.evidence.facts.hides_non_finite):
        return
    trained = (context.roles.trained | context.roles.copy) & context.watched(settings)
    hit = trained & table.is_saturated
    is_no_mask = table.new_norm < FLOAT16_MAX * np.sqrt(settings.mask_share * table.numel)
    hit &= is_no_mask | context.evidence.facts.hides_non_finite
    if context.evidence.facts.hides_non_finite:
        usual = context.columns.get("zero_share", table.zero_share)
        wiped = trained & (table.rank > 1) & (table.zero_share > usual + settings.new_zeros)
        context.keep_magnitudes(zero_share=np.where(wiped, usual, table.zero_share))
        hit |= wiped
    if hit.any() and not context.has_found("outlier", "zeroed"):
        message = (
            f"values look like infinity saved as 65504, or NaN saved as 0: {by_module(table, hit)}. "
            "Training has overflowed, and the save hides it"
        )
        yield _contradiction(context, "overflow", message, ranked(hit, table.max_abs))


INCONSISTENT_SAVE: StreamRule[InconsistentSettings] = StreamRule(
    name="inconsistent_save",
    settings=InconsistentSettings,
    evaluate=one_cause(
        "inconsistent_save", _layout, _empty_adapter, _unsaved, _ties, _copies, _identical_experts, _hidden_overflow
    ),
    silenced_by=(*NO_USABLE_WEIGHTS, "invalid_tensor:empty"),
    after=("outlier",),
    summary="A save contradicts itself",
    raised_when="Tensors contradict the configuration or their siblings, an adapter is empty or misnamed, or two "
    "copies differ",
    runbook="""
        What loads from this save is not the trained model. While the job still holds the weights, gather all ranks,
        unwrap the model and save into an empty folder. Compare that save's outputs with the running model's.
        """,
)

_AVERAGE = re.compile(r"(?:^|[./_])(?:ema|shadow)(?:[./_]|$)", re.IGNORECASE)


class CountSettings(TensorRuleSettings):
    least_share: float = limit(
        0.5, "The optimizer must take this share of the trainer's steps.", why="Healthy runs take over 0.9.", le=1
    )
    first_skips: int = limit(20, "It may skip so many at first.", why="A loss scaler does, to find its scale.", ge=0)
    least_scale: float = limit(1.0, "A loss scale below this has collapsed.", why="It is meant to enlarge gradients.")
    average_updates: int = limit(
        3, "For so many saves an average may rest, or equal its weights.", why="Some are updated rarely.", ge=1
    )
    usual_share: float = limit(
        0.9, "The counts go together from this share on.", why="A loss scaler skips a few steps.", le=1
    )


def _skipped_steps(context: Context, settings: CountSettings) -> Iterator[Problem]:
    """A script's step may count batches, of which an update takes several. So a low share alone proves nothing."""
    facts, state = context.evidence.facts, context.state
    count = facts.optimizer.step_count if facts.optimizer else None
    step = context.evidence.step if facts.trainer_step is None else facts.trainer_step
    if count is None or facts.updates is not None:
        return
    count_before, step_before = state.get("counts", (0, 0))
    state["counts"], taken, due = [count, step], count - count_before, step - step_before
    if taken < 0 or due <= 0 or context.has_found("optimizer_reset"):
        return
    is_behind, scale_before = taken < settings.usual_share * due, state.get("scale")
    state.update(followed=state.get("followed", 0) + (not is_behind and taken <= due), scale=facts.loss_scale)
    is_sinking = facts.loss_scale is not None and (scale_before is None or facts.loss_scale < scale_before)
    slipping = streak(context, "slipping", is_behind and (state["followed"] or is_sinking))  # that dates the onset
    has_collapsed = facts.loss_scale is not None and facts.loss_scale < settings.least_scale
    is_trainers = any(name.endswith("trainer_state.json") for name in facts.files) and bool(step_before)
    is_short = taken < settings.least_share * due and step - count > settings.first_skips * bool(facts.scaler)
    confirmed_by = signals(
        {
            "the counts went together before": state["followed"] >= 2,
            "the Trainer counts only updates": is_trainers,
            "the loss scale has collapsed": has_collapsed,
        }
    )
    if saves := streak(context, "skips", is_short and confirmed_by):
        scale = f", and the loss scale is {facts.loss_scale:.3g}" if facts.loss_scale is not None else ""
        yield Problem(
            COUNTS_DISAGREE.name,
            f"the optimizer took {taken:,} of the last {counted(due, 'step')}{scale}. "
            "The others were skipped: look for gradients that overflow, and try bfloat16",
            subject="skipped",
            saves_ago=max(saves, slipping) - 1,
            damages=True,
            grounds="suspicion",
            score=settings.least_share * due / max(taken, 1),
            confirmed_by=confirmed_by,
            measure="optimizer_step",
            value=count,
            usual=count_before + due,
            limit=count_before + settings.least_share * due,
        )


def _scheduler(context: Context, settings: CountSettings) -> Iterator[Problem]:
    facts, state, steps = context.evidence.facts, context.state, steps_taken(context)
    count, step, period = facts.scheduler_step, context.evidence.step, facts.scheduler.get("T_max")
    if count is None:
        return
    before, step_before, steps_before = state.get("scheduler", (0, 0, None))
    state["scheduler"] = [count, step, steps]
    goes_on = step > step_before and (steps or 0) >= (steps_before or 0) and not context.roles.is_merge
    # Having followed the step, it now counts just the steps since a resume.
    is_behind = 0 < before == step_before and count == step - step_before
    fields: dict[str, Any] = {"grounds": "change", "measure": "scheduler_step", "value": count}
    if goes_on and (count < before or is_behind):
        rate = "" if (now := rate_of(context)) is None else f", and the learning rate is {now:.3g}"
        yield Problem(
            COUNTS_DISAGREE.name,
            f"the schedule has started again: its count went from {before:,} to {count:,}{rate}. "
            "The run seems to have resumed without its scheduler's state",
            lasting=False,
            subject="schedule",
            confirmed_by=("the run's other counts go on",),
            usual=before,
            **fields,
        )
    elif streak(context, "unstepped", count == 0 and (steps or 0) > 0) > 2:
        message = "the scheduler's count is still 0. Is scheduler.step() never called?"
        yield Problem(COUNTS_DISAGREE.name, message, subject="pace", **fields)
    elif isinstance(period, int) and count > 2 * period > 0:
        message = f"the cosine schedule of {period:,} steps has taken {count:,}. Is it stepped by batch, not by epoch?"
        yield Problem(COUNTS_DISAGREE.name, message, subject="pace", limit=period, **fields)


def _average(context: Context, settings: CountSettings) -> Iterator[Problem]:
    table, state = context.table, context.state
    if is_unknown(table.leader):
        return
    averages = ~np.isnan(table.leader) & (table.rank > 1) & context.watched(settings) & ~context.frozen
    averages = named_among(table, averages, _AVERAGE.search)
    averages[averages] = table.l2_distance[table.leader[averages].astype(np.intp)] > 0
    if not averages.any():
        return
    is_still, is_equal = (table.l2_distance[averages] == 0).all(), (table.lag[averages] == 0).all()
    state["has_lagged"] = bool(state.get("has_lagged") or not (is_still or is_equal))
    has_begun = context.evidence.facts.average_updates != 0
    for subject, holds, is_sure, what in (
        ("still average", is_still, has_begun, "stands still while they train. Is its update never called"),
        ("equal average", is_equal, state["has_lagged"], "equals them. Is its decay 0, or does it share their memory"),
    ):
        if (saves := streak(context, subject, holds)) >= settings.average_updates:
            yield Problem(
                COUNTS_DISAGREE.name,
                f"the average of the weights, {by_module(table, averages)}, {what}?",
                subject=subject,
                tensors=names_of(table, np.flatnonzero(averages)),
                saves_ago=context.onset(saves),
                damages=True,
                grounds="suspicion",
                score=saves / settings.average_updates,
                confirmed_by=signals({"the weights that it follows go on": is_sure}),
                measure="lag",
                value=table.lag[averages][0],
            )


COUNTS_DISAGREE: StreamRule[CountSettings] = StreamRule(
    name="counts_disagree",
    settings=CountSettings,
    evaluate=one_cause("counts_disagree", _skipped_steps, _scheduler, _average),
    silenced_by=NO_USABLE_WEIGHTS,
    after=(*STREAM_RULES, "inconsistent_save", "base_not_loaded"),
    has_notes=True,
    summary="The optimizer, the schedule or an average does not keep step",
    raised_when="The optimizer skips most steps, the schedule starts again, or an average stops or loses its lag",
    runbook="""
        A loss scaler skips steps whose gradients overflow: find the layer, or train in bfloat16. A schedule starts
        again when a resume omits the scheduler's state. Do not evaluate or ship an average that stands still.
        """,
)


class BaseSettings(TensorRuleSettings):
    cosine: float = limit(
        0.5, "A matrix was not loaded if its cosine to the base is lower,", why="Loaded ones keep over 0.99.", lt=1
    )
    loaded: float = limit(0.9, "while others have this,", why="Long training turns all of them.", lt=1)
    unrelated: float = limit(0.1, "or if the typical one is below this.", why="No training turns them so far.", lt=1)


def _base(context: Context, settings: BaseSettings) -> Iterator[Problem]:
    table, base, name = context.table, context.evidence.facts.base, BASE_NOT_LOADED.name
    if base is None:  # only a run's first save is compared with it
        yield from filter(None, (context.last_problem(name, subject) for subject in ("", "unchecked")))
        return
    if base.error or not (base.paired or context.roles.adapter.any()):
        why = base.error or "no tensor has a partner there"
        yield Problem(name, f"not compared with {base.location}: {why}", subject="unchecked", grounds="change")
        return
    paired = context.roles.matrices & context.watched(settings) & ~np.isnan(table.base_cosine)
    is_new_head = named(context, "head", lambda each: HEAD.search(each) and not re.search(r"lm_head|\.\d+\..*\.", each))
    cosine, paired = table.base_cosine, paired & ~is_new_head
    is_clear = (cosine[paired] > settings.loaded).any() or median(cosine[paired]) < settings.unrelated
    lost = paired & (cosine < settings.cosine) & is_clear
    if lost.any():
        rows = ranked(lost, -cosine)
        yield Problem(
            name,
            f"{len(rows):,} of {paired.sum():,} matrices were not loaded from {base.location}: "
            f"{by_module(table, lost)}. Look for strict=False, a prefix in the names, or a later initialisation",
            tensors=names_of(table, rows),
            damages=True,
            grounds="suspicion",
            score=(1 - cosine[rows[0]]) / (1 - settings.cosine),
            far=1,
            measure="base_cosine",
            value=cosine[rows[0]],
            limit=settings.cosine,
        )


def _new_tokens(context: Context, settings: BaseSettings) -> Iterator[Problem]:
    table, base = context.table, context.evidence.facts.base
    resized = context.columns["resized"] = context.column("resized", bool)
    resized[[row for name in (base.reshaped if base else ()) if (row := table.row(name)) is not None]] = True
    resized = named_among(table, resized & context.watched(settings) & ~context.frozen, _EMBEDDING.search)
    is_still = resized.any() and (table.l2_distance[resized] == 0).all() and (table.l2_distance > 0).any()
    if (saves := streak(context, "still", is_still)) > 1:
        yield Problem(
            BASE_NOT_LOADED.name,
            f"{by_module(table, resized)} was resized but does not train, so the rows of new tokens stay as they were "
            "drawn. Train the embedding and the head, in PEFT with modules_to_save",
            subject="new tokens",
            tensors=names_of(table, np.flatnonzero(resized)),
            saves_ago=saves,
            damages=True,
            grounds="change",
            confirmed_by=("the base has another number of tokens",),
            measure="l2_distance",
            value=0,
        )


BASE_NOT_LOADED: StreamRule[BaseSettings] = StreamRule(
    name="base_not_loaded",
    settings=BaseSettings,
    evaluate=one_cause("base_not_loaded", _base, _new_tokens),
    silenced_by=NO_USABLE_WEIGHTS,
    after=("inconsistent_save",),
    has_notes=True,
    summary="The run did not start from its base model",
    raised_when="Matrices are unrelated to `base`, or new tokens do not train. New heads, resized tables and fewer "
    "layers are normal",
    runbook="""
        The named tensors began as random values. Print the missing and unexpected keys that `load_state_dict`
        returns, and start again. List intended ones in `rules.base_not_loaded.exclude`.
        """,
)
