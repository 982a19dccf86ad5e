"""Everything that the rules can see of one round."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_high

import numpy as np

from monitor.diff.sketch import Update
from monitor.diff.sums import bounded
from monitor.rules.federation.fit import Fit
from monitor.rules.federation.measures import Measured, others_median
from monitor.rules.federation.memory import BASELINE_ROUNDS, ClientMemory, FederationMemory
from monitor.rules.federation.profile import UpdateProfile
from monitor.rules.federation.rule_settings import FederationRuleSettings
from monitor.rules.federation.verdict import DIRECTION, OUTLIER, STALE, RoundInput

USUALLY_HIGH = 0.3
"""From this own cosine on, a client's updates resemble each other enough to be judged by their direction."""
DISTURBED_ROUNDS = 2
"""For how many rounds after a harmful update the other clients may be reacting to it."""
STILL_STEADY = 0.5
"""The share of its usual own cosine below which a client has turned."""
_MANY_FLAGGED = 0.15
_SMALLEST_CROWD = 3
_MAIN_LAYERS, _MAIN_SHARE = 3, 0.8
_NO_PROFILE = UpdateProfile()


@dataclass(frozen=True)
class RoundContext:
    given: RoundInput
    measured: Mapping[str, Measured]
    """Of the usable updates."""
    pasts: Mapping[str, ClientMemory]
    federation: FederationMemory
    earlier_models: Mapping[int, Update]
    """By round: the global model that the clients were given, less that earlier one."""
    fit: Fit
    settings: FederationRuleSettings

    def profile(self, client: str) -> UpdateProfile:
        return self.given.profiles.get(client, _NO_PROFILE)

    @cached_property
    def moving(self) -> dict[str, Measured]:
        """Without the idle clients."""
        return {name: now for name, now in self.measured.items() if now.unit is not None}

    @cached_property
    def _flagged_count(self) -> int:
        return sum(bool(self.pasts[name].flagged) for name in self.moving)

    @cached_property
    def _has_turned_client(self) -> bool:
        return any(DIRECTION in self.pasts[name].flagged for name in self.moving)

    def model_moves_away_from(self, client: str) -> bool:
        """Whether its honest update may point back at an earlier model.

        That is so if it is at times absent, dropped or left out, or if bad clients outweigh it or undo its steps.
        """
        past = self.pasts[client]
        if self.federation.is_sampled or past.round != self.given.number - 1:
            return True
        if STALE in past.flagged:
            return False
        if self._has_turned_client:
            return True
        others_flagged = self._flagged_count - bool(past.flagged)
        return bool(past.strikes.keys() - {STALE}) or others_flagged > _MANY_FLAGGED * len(self.moving)

    @cached_property
    def with_sound_past(self) -> list[str]:
        """The moving clients, without those whose whole past is one fault and so nothing to compare with."""
        return [name for name in self.moving if OUTLIER not in self.pasts[name].flagged]

    def is_disturbed(self, client: str) -> bool:
        """Another client's suspect update has just moved the global model, so this one may only be reacting."""
        until, culprits = self.federation.disturbed_until, self.federation.disturbed_by
        return until is not None and 0 <= until - self.given.number < DISTURBED_ROUNDS and client not in culprits

    def usual_cosine(self, client: str, rounds: int = BASELINE_ROUNDS) -> float | None:
        past = self.pasts[client]
        return median(past.cosines[-BASELINE_ROUNDS:]) if len(past.recent) >= rounds and past.cosines else None

    @cached_property
    def steadiness(self) -> dict[str, float]:
        """Each client's own cosine as a share of its usual one, where that is high."""
        return {
            name: now.own_cosine / usual
            for name, now in self.moving.items()
            if now.own_cosine is not None and (usual := self.usual_cosine(name)) and usual >= USUALLY_HIGH
        }

    @cached_property
    def crowd_steadiness(self) -> float | None:
        return median_high(self.steadiness.values()) if len(self.steadiness) >= _SMALLEST_CROWD else None

    @cached_property
    def relative_work(self) -> dict[str, float]:
        """How much each client trains, over the others' median: by batches, else examples, else recovered weight."""
        for amounts in (
            {name: self.profile(name).batches for name in self.moving},
            {name: self.profile(name).examples for name in self.moving},
            self.fit.weights if self.fit.is_exact else {},
        ):
            known = {name: amount for name, amount in amounts.items() if amount and amount > 0}
            if others := others_median(known, high=False, at_least=1):
                return {name: bounded(known[name] / others[name]) for name in others}
        return {}

    @cached_property
    def layer_ratios(self) -> dict[str, dict[str, float]]:
        """By client and layer: the update's norm over the other clients' median."""
        by_layer: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for name in self.moving:
            for layer, norm in self.profile(name).layer_norms.items():
                by_layer[layer][name] = norm
        ratios: dict[str, dict[str, float]] = {name: {} for name in self.moving}
        for layer, norms in by_layer.items():
            for name, usual in others_median(norms).items():
                ratios[name][layer] = bounded(norms[name] / usual)
        return ratios

    @cached_property
    def own_distances(self) -> dict[str, tuple[float, float]]:
        """Each client's distance from its own last weights, over its update's norm; and that over the others'."""
        step, distances = self.earlier_models.get(self.given.base_round - 1), {}
        for name, now in self.moving.items():
            past = self.pasts[name]
            if step and past.round == self.given.number - 1 and (last := past.last_sketch) is not None:
                with np.errstate(all="ignore"):
                    distance = float(np.linalg.norm(now.unit + (step.sketch - last) / now.norm))
                if 0 < distance < math.inf:
                    distances[name] = distance
        high, low = (others_median(distances, high=side, at_least=1) for side in (True, False))
        return {name: (distances[name], bounded(2 * distances[name] / (high[name] + low[name]))) for name in high}

    def main_layers(self, client: str, in_excess: bool = False) -> tuple[str, ...]:
        """The few layers that hold most of its update or, `in_excess`, of its difference from the others' norms."""
        norms, ratios = self.profile(client).layer_norms, self.layer_ratios.get(client)
        if in_excess and ratios:
            norms = {layer: abs(norms[layer] - norms[layer] / ratio) for layer, ratio in ratios.items() if ratio}
        needed = math.sqrt(_MAIN_SHARE) * math.hypot(*norms.values())
        chosen: list[str] = []
        for layer in sorted(norms, key=lambda layer: -norms[layer])[:_MAIN_LAYERS]:
            if math.hypot(*(norms[each] for each in chosen)) < needed:
                chosen.append(layer)
        return tuple(chosen)
