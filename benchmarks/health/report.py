"""Scores the findings against the faults that were put in."""

import math
from collections import Counter
from statistics import fmean, stdev
from typing import NamedTuple

from benchmarks.health.plans import FAULTS, HELD_OUT_FAMILY, NOTES

WITHIN = 5
"""A fault counts as named in the first save that can show it, or in one of the next four."""


class Finding(NamedTuple):
    save: int
    rule: str
    severity: str
    last_good_step: int | None
    message: str


def naming(plan, findings):
    """The first finding that names the plan's fault in time, if any."""
    right = (
        each
        for each in findings
        if each.rule in FAULTS[plan.fault][1] and plan.onset <= each.save < plan.onset + WITHIN
        if each.severity != "info" or plan.fault in NOTES
    )
    return next(right, None)


def loss_showed(plan, losses, save):
    """Whether by this save the loss was not finite, or a mean between two saves had clearly risen.

    Clearly is by 10% and by three standard errors, over the two intervals before the fault. For a fault that is there
    from the start, the first interval stands in for those.
    """
    start = max(plan.fault_step, plan.every)
    before = losses[max(start - 2 * plan.every, 0) : start]
    if not all(map(math.isfinite, losses[: save * plan.every])):
        return True
    ends = [end for end in range(plan.every, save * plan.every + 1, plan.every) if end > start]
    for after in (losses[max(end - plan.every, start) : end] for end in ends):
        error = stdev(before) * math.sqrt(1 / len(before) + 1 / len(after))
        if fmean(after) - fmean(before) > max(0.1 * fmean(before), 3 * error):
            return True
    return False


def report(runs, findings, losses):
    healthy, faulty = [plan for plan in runs if not plan.fault], [plan for plan in runs if plan.fault]
    named = {plan: found for plan in faulty if (found := naming(plan, findings[plan.name]))}
    showed = {
        plan
        for plan in faulty
        if loss_showed(plan, losses[plan.name], named[plan].save if plan in named else plan.onset + WITHIN - 1)
    }
    yield "| Fault | Named | By | In save | The loss had shown it |\n|---|---|---|---|---|"
    for fault in FAULTS:
        own = [plan for plan in faulty if plan.fault == fault]
        hits = [plan for plan in own if plan in named]
        rules = ", ".join(sorted({f"`{named[plan].rule}`" for plan in hits})) + " (note)" * (fault in NOTES)
        delays = sorted({named[plan].save - plan.onset + 1 for plan in hits})
        saves = " to ".join(map(str, dict.fromkeys(delays[:1] + delays[-1:])))
        shown = len(showed.intersection(own))
        yield f"| {fault.replace('_', ' ')} | {len(hits)} of {len(own)} | {rules} | {saves} | {shown} of {len(own)} |"

    false = [
        (plan, each)
        for plan in runs
        for each in findings[plan.name]
        if each.severity != "info" and (not plan.fault or each.save < plan.onset)
    ]
    warned = {plan: found for plan, found in named.items() if found.severity != "info"}
    late = Counter(max((found.last_good_step or 0) // plan.every - plan.onset + 1, 0) for plan, found in warned.items())
    notes = Counter(each.rule for plan in healthy for each in findings[plan.name] if each.severity == "info")
    yield f"\nNamed: {len(named)} of {len(faulty)}. Of those, the loss had shown {len(showed & set(named))}."
    yield f"Warnings by how many saves after the fault their last good checkpoint is: {dict(sorted(late.items()))}"
    yield f"Healthy runs with a warning: {len({plan for plan, _ in false if not plan.fault})} of {len(healthy)}"
    yield f"Healthy checkpoints: {sum(plan.saves for plan in healthy)}. Notes on them: {dict(notes)}"
    unseen = [plan for plan in faulty if plan.family == HELD_OUT_FAMILY]
    yield f"Named in {HELD_OUT_FAMILY}: {sum(plan in named for plan in unseen)} of {len(unseen)}"
    for plan in faulty:
        if plan not in named:
            yield f"Missed: {plan.name} from save {plan.onset}; found {[each[:3] for each in findings[plan.name]]}"
    for plan, each in false:
        yield f"False warning: {plan.name}, {each.rule}: {each.message}"
