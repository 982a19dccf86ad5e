"""Which consortia the detection benchmark trains for one seed, and which faults branch off them."""

import copy
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.consortium import RATES, VARIANTS, Consortium, Fault, Round, Setup, Weights

SIZES = (3, 5, 20)
HONEST_ROUNDS = 18
ONSETS = (9, 14)
MIDWAY_ROUNDS, START_ROUNDS = 5, 8
MIDWAY = (
    *("unscaled", "standardised", "stale", "lagging", "never loads", "noise", "rate", "flip"),
    *("dropped", "claims", "collusion", "labels", "tampered", "NaN"),
)
FROM_THE_START = ("unscaled", "rate", "stale", "noise", "dropped")
ONLY_REPORTED = ("never loads", "flip", "labels", "collusion")
INVISIBLE = {"FedBN": ("unscaled", "standardised"), "FedAdam": ("dropped", "tampered")}
"""FedBN sends no statistics of the inputs, and FedAdam's step is no sum of the updates. These pairs are not drawn."""


@dataclass(frozen=True)
class Run:
    setup: Setup
    fault: Fault | None
    initial: Weights
    rounds: list[Round]
    """From round 1. A fault's run shares the rounds before its start with the honest run."""


def load_runs(seed: int, sites: int, cache: Path | None) -> list[Run]:
    if cache is None:
        return train_runs(seed, sites)
    path = cache / f"runs-{seed}-{sites}.pickle"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(train_runs(seed, sites)))
    return pickle.loads(path.read_bytes())


def train_runs(seed: int, sites: int) -> list[Run]:
    """An honest run of each variant. Each kind of fault is drawn twice, each time in a variant of its own."""
    rng = np.random.default_rng([seed, sites])
    planned: dict[str, list[Fault]] = {variant: [] for variant in VARIANTS}
    draws = [(kind, True, 2) for kind in MIDWAY] + [(kind, False, 2) for kind in FROM_THE_START]
    for kind, midway, count in [*draws, *((kind, False, 1) for kind in ONLY_REPORTED)]:
        possible = [variant for variant in VARIANTS if kind not in INVISIBLE.get(variant, ())]
        for variant in rng.choice(possible, count, replace=False):
            site, partner = (rng.permutation(sites - (variant == "a site joins"))[:2] + 1).tolist()
            start = int(rng.integers(*ONSETS, endpoint=True)) if midway else 1
            planned[variant].append(Fault(kind, 1 if kind == "labels" else site, start, partner))
    runs = []
    for variant, faults in planned.items():
        dirichlet, optimizer = float(rng.choice([0.2, 0.5, 100])), str(rng.choice(list(RATES)))
        runs += _train_with_branches(Setup(int(rng.integers(1 << 30)), sites, variant, dirichlet, optimizer), faults)
    return runs


def _train_with_branches(setup: Setup, faults: list[Fault]) -> list[Run]:
    honest, rounds, runs = Consortium(setup), [], []
    for number in range(1, HONEST_ROUNDS + 1):
        for fault in (fault for fault in faults if fault.start == number):
            branch = copy.deepcopy(honest)
            branch.fault = fault
            later = [branch.advance() for _ in range(START_ROUNDS if number == 1 else MIDWAY_ROUNDS)]
            runs.append(Run(setup, fault, honest.models[0], rounds + later))
        rounds.append(honest.advance())
    return [Run(setup, None, honest.models[0], rounds), *runs]
