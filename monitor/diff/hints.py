"""Guess which missing names were renamed to which unused ones, and suggest remap rules for them."""

import re
import shlex
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Jaro, LCSseq, Postfix, Prefix

Rule = tuple[str, str]

_LEAST_SIMILARITY = 0.7
_MOST_SUGGESTIONS = 3
_LONGEST_NAME = 512  # similarity is quadratic in a name's length
_FULL_SEARCH_PAIRS = 2_000_000
_NEIGHBOURS = 4
_MOST_RULES = 6
_PAIRS_STUDIED, _NAMES_TRIED, _RULES_CONFIRMED = 24, 200, 12
_CLEAR_LEAD, _NEW_WORD_COST = 0.1, 0.15

_CAMEL_CASE = re.compile(r"(?<=\.)[A-Z][^.a-z]*[a-z][^.]*\.")
_NUMBER = re.compile(r"\d+")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_SEGMENT = re.compile(r"[^./]*[./]|[^./]+")
# TensorFlow's and Flax's words for PyTorch's, which no spelling distance would find.
_SYNONYMS = {"gamma": "weight", "beta": "bias", "kernel": "weight", "scale": "weight"}


@dataclass(frozen=True, slots=True)
class Remap:
    """Rules, to be applied in turn, and how many of the missing names they supply."""

    rules: tuple[Rule, ...]
    fixes: int

    def arguments(self) -> str:
        """Ready to paste into a shell."""
        return " ".join(f"--remap {shlex.quote(f'{pattern}={new}')}" for pattern, new in self.rules)


def rename_hint(removed: Collection[str], added: Collection[str], kept: Collection[str] = ()) -> str | None:
    """A short sentence on how removed names seem to have become added ones. `kept` names are on both sides."""
    # `diff --remap` renames both sides, so a rule must also leave the added names alone.
    if remap := find_remap(added, removed, {*kept, *added}):
        return f"{remap.fixes:,} of {len(removed):,} removed names look renamed; pair them with {remap.arguments()}"
    first = sorted(added)[:10]
    similar = suggestions(first, removed)
    return next((f"{name} may be {similar[name][0]} renamed" for name in first if similar[name]), None)


def without_variant(name: str) -> str:
    """The name without its first inner CamelCase segment, where Burn puts an enum's variant."""
    return _CAMEL_CASE.sub("", name, count=1)


def suggestions(missing: Sequence[str], unused: Collection[str]) -> dict[str, tuple[str, ...]]:
    """For each missing name, the unused names that may be meant, the likeliest first.

    The first names, which reports show, are set against every unused name. Past two million pairs, the rest are set
    against their neighbours in a few orderings, which keeps the work near linear.
    """
    spare = set(unused)
    pool = sorted(name for name in spare if len(name) <= _LONGEST_NAME)
    searched_fully = max(10, _FULL_SEARCH_PAIRS // max(1, len(pool)))
    near = _neighbourhood(pool if len(missing) > searched_fully else [])
    found: dict[str, tuple[str, ...]] = {}
    for place, name in enumerate(missing):
        if (plain := without_variant(name)) in spare:
            found[name] = (plain,)
            continue
        choices = [] if len(name) > _LONGEST_NAME else pool if place < searched_fully else near(name)
        ranked = process.extract(name, choices, scorer=Jaro.similarity, limit=_MOST_SUGGESTIONS)
        found[name] = tuple(choice for choice, score, _ in ranked if score >= _LEAST_SIMILARITY)
    return found


def _neighbourhood(pool: list[str]) -> Callable[[str], list[str]]:
    def keys(name: str) -> tuple[str, ...]:
        numbers = ".".join(_NUMBER.findall(name))
        return name, name[::-1], f"{numbers} {name[::-1]}"

    orders = [sorted(zip(column, pool, strict=True)) for column in zip(*map(keys, pool), strict=True)]
    columns = [([key for key, _ in order], [name for _, name in order]) for order in orders]

    def near(name: str) -> list[str]:
        names: set[str] = set()
        for (sorted_keys, sorted_names), key in zip(columns, keys(name), strict=False):
            at = bisect_left(sorted_keys, key)
            names.update(sorted_names[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS])
        return sorted(names)

    return near


def find_remap(missing: Collection[str], unused: Collection[str], kept: Collection[str] = ()) -> Remap | None:
    """Rules that turn many unused names into missing ones, change no `kept` name and make no two names one."""
    wanted, spare, fixed = set(missing), sorted(unused), set(kept)
    rules: list[Rule] = []
    while wanted and spare and len(rules) < _MOST_RULES:
        # A weight and its bias are found in every layer, so two names prove little unless they are all there is.
        least = 2 if min(len(wanted), len(spare)) == 2 else 3
        found = _best_rule(wanted, spare, fixed, least)
        if found is None:
            break
        rule, renamed = found
        rules.append(rule)
        supplied = wanted.intersection(renamed)
        spare = sorted(set(renamed) - supplied)
        wanted -= supplied
        fixed |= supplied
    return Remap(tuple(rules), len(missing) - len(wanted)) if rules else None


def _best_rule(wanted: set[str], spare: list[str], kept: set[str], least: int) -> tuple[Rule, list[str]] | None:
    pairs = list(_partners(_spread(spare, _PAIRS_STUDIED), wanted))
    rules = {rule for old, new in pairs for rule in _rules_between(old, new, spare, wanted)}
    trial = {*_spread(spare, _NAMES_TRIED), *(old for old, _ in pairs)}
    trial_kept, taken = _spread(sorted(kept), _NAMES_TRIED), kept - wanted
    scores = Counter[Rule]()
    for rule in rules:
        # What is not printable would be shown escaped, and no longer work when pasted.
        if "".join(rule).isprintable() and _apply(rule, trial_kept) == trial_kept:
            scores[rule] = len(wanted.intersection(_apply(rule, trial)))
    for rule in sorted(scores, key=lambda rule: (-scores[rule], len(rule[0]), rule))[:_RULES_CONFIRMED]:
        renamed = _apply(rule, spare)
        distinct = len(set(renamed)) == len(renamed) and taken.isdisjoint(renamed) and all(renamed)
        if distinct and len(wanted.intersection(renamed)) >= least and _apply(rule, kept) == list(kept):
            return rule, renamed
    return None


def _apply(rule: Rule, names: Iterable[str]) -> list[str]:
    pattern = re.compile(rule[0])
    return [pattern.sub(rule[1], name) for name in names]


def _spread(names: list[str], count: int) -> list[str]:
    """A sample of the names. Steps of the golden ratio avoid picking the same tensor from every layer."""
    if len(names) <= count:
        return names
    return [names[int(step * 0.6180339887 % 1 * len(names))] for step in range(count)]


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in _WORD.findall(name)]


def _partners(sample: list[str], wanted: set[str]) -> Iterator[tuple[str, str]]:
    """Each name with the wanted name most like it. A near tie gives none: a wrong rule would mix up weights."""
    pool = sorted(name for name in wanted if len(name) <= _LONGEST_NAME)
    sample = [name for name in sample if len(name) <= _LONGEST_NAME]
    if not (pool and sample):
        return
    shared = process.cdist(list(map(_words, sample)), list(map(_words, pool)), scorer=LCSseq.similarity)
    for name, row in zip(sample, shared, strict=True):
        if not row.max():
            continue
        rivals = [pool[at] for at in np.flatnonzero(row == row.max())[:_NAMES_TRIED]]
        ranked = sorted(((_likeness(name, rival), rival) for rival in rivals), reverse=True)
        if len(ranked) == 1 or ranked[0][0] - ranked[1][0] >= _CLEAR_LEAD:
            yield name, ranked[0][1]


def _likeness(old: str, new: str) -> float:
    before, after = Counter(_words(old)), Counter(_words(new))
    lost, gained = before - after, after - before
    same_numbers = _NUMBER.findall(old) == _NUMBER.findall(new)
    return 2 * same_numbers + Jaro.similarity(" ".join(lost), " ".join(gained)) - _NEW_WORD_COST * gained.total()


def _rules_between(old: str, new: str, spare: list[str], wanted: set[str]) -> Iterator[Rule]:
    """Rules that turn `old` into `new`, from the segments that differ and more or less of their surroundings."""
    before, after = _SEGMENT.findall(old), _SEGMENT.findall(new)
    if new.endswith(old) and before:
        prefix = new.removesuffix(old)
        # Often only a model's body gains the prefix, and its head keeps its names.
        heads = sorted({_SEGMENT.findall(name)[0] for name in spare if name and prefix + name in wanted})
        if len(heads) <= 8:
            yield f"^({'|'.join(map(re.escape, heads))})", _literal(prefix) + r"\1"
        yield f"^(?!{re.escape(prefix)})", _literal(prefix)
    start = Prefix.similarity(before, after)
    end = Postfix.similarity(before[start:], after[start:])
    for left in {start, max(0, start - 1), max(0, start - 2), 0}:
        for right in {end, max(0, end - 1), 0}:
            divider = before[left - 1][-1] if left else ""
            was, becomes = (divider + "".join(side[left : len(side) - right]) for side in (before, after))
            pattern, replacement = _for_any_number(was, becomes)
            yield f"{'' if left else '^'}{pattern}{'' if right else '$'}", replacement


def _for_any_number(was: str, becomes: str) -> Rule:
    """Numbers that both have, such as a layer's, become groups."""
    old, new = re.split(r"(\d+)", was), re.split(r"(\d+)", becomes)
    pattern, replacement = list(map(re.escape, old)), list(map(_literal, new))
    blocks = LCSseq.editops(old[1::2], new[1::2]).as_matching_blocks()
    shared = [(block.a + step, block.b + step) for block in blocks for step in range(block.size)]
    for group, (source, target) in enumerate(shared[:9], 1):
        pattern[2 * source + 1], replacement[2 * target + 1] = r"(\d+)", f"\\{group}"
    return "".join(pattern), "".join(replacement)


def _literal(text: str) -> str:
    """As a replacement. The last "=" of --remap divides it, so that one is spelt in octal."""
    return text.replace("\\", r"\\").replace("=", r"\075")
