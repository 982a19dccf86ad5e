"""Which runs the benchmark trains. A run's settings follow from its name."""

import math
import random
from dataclasses import dataclass, replace

FAMILIES = ("phi", "llama", "mixtral", "ema", "cnn", "lora", "finetune")
HELD_OUT_FAMILY = "phi"
"""No threshold was tuned on this architecture."""
REPORTED_ROUND = 4
"""Its seeds were first trained after the last change to a threshold. Raise it when you tune a rule on this round."""
PRETRAINED = ("lora", "finetune")

# For each family, the block that faults go into and a weight matrix in it.
BLOCKS = {
    "llama": ("model.layers.1.mlp.", "up_proj.weight"),
    "mixtral": ("model.layers.1.self_attn.", "v_proj.weight"),
    "phi": ("model.layers.1.mlp.fc1.", "weight"),
    "finetune": ("bert.encoder.layer.3.intermediate.", "dense.weight"),
    "lora": ("base_model.model.transformer.h.3.attn.c_attn.", "lora_A.default.weight"),
    "ema": ("net.hidden.", "weight"),
    "cnn": ("net.middle.", "weight"),
}

# Families that each fault is injected into, and the rules that name it rightly.
_SMALL = ("llama", "mixtral", "ema", "cnn", "phi")
_JUMPS = ("diverging", "update_spike")
FAULTS = {
    "layer_freezes": ((*_SMALL, "finetune"), ("not_training",)),
    "layer_only_decays": (("llama", "cnn", "phi"), ("not_training",)),
    "left_out_of_optimizer": (_SMALL, ("not_training",)),
    "lora_b_stays_zero": (("lora",), ("not_training",)),
    "bfloat16_norms_stuck": (("llama", "phi"), ("not_training",)),
    "experts_die": (("mixtral",), ("not_training",)),
    "fused_experts_die": (("mixtral",), ("not_training",)),
    "ema_never_moves": (("ema",), ("not_training",)),
    "frozen_layer_moves": (("llama", "cnn", "phi"), ("frozen_changed",)),
    "rate_creeps_up": ((*_SMALL, "lora"), _JUMPS),
    "rate_far_too_high": (("llama", "mixtral", "phi"), _JUMPS),
    "one_tensor_grows": (_SMALL, _JUMPS),
    "top_exponent_bit_flips": (_SMALL, ("outlier", "non_finite")),  # it can overflow before the next save
    "one_value_times_256": ((*_SMALL, "finetune"), ("outlier",)),
    "three_rows_times_20": (("llama", "mixtral", "phi", "finetune"), ("outlier",)),
    "negative_variance": (("cnn",), ("invalid_tensor",)),
    "weights_saved_empty": (("llama", "phi"), ("invalid_tensor",)),
    "starts_again": ((*_SMALL, "lora"), ("restarted",)),
    "starts_from_other_weights": (_SMALL, ("restarted",)),
    "loads_an_old_save": (_SMALL, ("restarted",)),
    "optimizer_state_lost": (("llama", "ema", "phi"), ("optimizer_reset",)),
}
FROM_THE_START = {
    *("left_out_of_optimizer", "lora_b_stays_zero", "bfloat16_norms_stuck", "ema_never_moves"),
    *("rate_far_too_high", "weights_saved_empty"),
}
NOTES = {"left_out_of_optimizer", "bfloat16_norms_stuck", "ema_never_moves"}
"""These look like a deliberate freeze, so the right answer is a note."""

_RATES = {"lora": (1e-4, 1e-3), "finetune": (1e-5, 1e-4), "cnn": (5e-4, 5e-3), "ema": (5e-4, 5e-3)}
_HEALTHY_RUNS = {"llama": 22, "mixtral": 16, "ema": 18, "cnn": 18, "phi": 20, "lora": 3, "finetune": 3}
_SCHEDULES = ("cosine", "linear", "constant", "restarts", "inverse_sqrt", "stable_then_decay", "step")


@dataclass(frozen=True)
class Plan:
    name: str
    family: str
    seed: int
    fault: str | None
    every: int
    saves: int
    onset: int
    """The first save that can show the fault, counted from 1."""
    rate: float
    schedule: str
    warm_up: float
    weight_decay: float
    sgd: bool
    saves_bfloat16: bool
    fused: bool
    """Experts are saved as one tensor for each layer."""
    has_frozen_layer: bool

    @property
    def steps(self):
        return self.every * self.saves

    @property
    def fault_step(self):
        """The fault comes after this many optimizer steps: halfway between two saves, or at the start."""
        return 0 if self.fault in FROM_THE_START else self.every * (self.onset - 1) + self.every // 2

    def rate_factor(self, step):
        warm_up = self.warm_up * self.steps
        done = max(step - warm_up, 0) / (self.steps - warm_up)
        factor = {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "linear": 1 - done,
            "constant": 1,
            "restarts": (1 + math.cos(math.pi * (3 * done % 1))) / 2,
            "inverse_sqrt": (1 + 20 * done) ** -0.5,
            "stable_then_decay": min(1, 5 * (1 - done)),
            "step": 0.1 ** int(2.5 * done),
        }[self.schedule] * min(1, (step + 1) / (warm_up + 1))
        if self.fault == "rate_creeps_up":
            factor *= 1.8 ** (max(step - self.fault_step, 0) / self.every)
        return factor


def plan(family, fault, number, round_):
    name = f"{family}-{fault or 'healthy'}-{round_}-{number}"
    draw = random.Random(name)
    low, high = _RATES.get(family, (3e-4, 5e-3))
    sgd = family in ("cnn", "ema") and draw.random() < 0.4
    is_large = family in PRETRAINED
    made = Plan(
        name=name,
        family=family,
        seed=draw.randrange(10**6),
        fault=fault,
        every=draw.choice([2, 3, 4] if is_large else [2, 3, 5, 8, 12, 20]),
        saves=14 if is_large else draw.randint(10, 22),
        onset=0,
        rate=low * (high / low) ** draw.random() * (20 if sgd else 1),
        schedule=draw.choice(_SCHEDULES),
        warm_up=draw.choice([0, 0.03, 0.1, 0.3]),
        weight_decay=draw.choice([0, 5e-4] if sgd else [0, 0.01, 0.1]),
        sgd=sgd,
        saves_bfloat16=family in ("llama", "mixtral", "phi") and draw.random() < 0.25,
        fused=draw.random() < 0.5,
        has_frozen_layer=not is_large and draw.random() < 0.15,
    )
    return _with_fault(made, draw) if fault else made


def _with_fault(made, draw):
    onset = 1 if made.fault in FROM_THE_START else draw.randint(6, 9)
    made = replace(
        made,
        onset=onset,
        saves=max(onset + 6, 10),
        every=min(max(made.every, 3), 8),
        schedule=draw.choice(["constant", "inverse_sqrt", "stable_then_decay", "linear"]),
        has_frozen_layer=made.fault == "frozen_layer_moves",
        saves_bfloat16=False,
    )
    match made.fault:
        case "layer_only_decays" | "experts_die" | "fused_experts_die":
            # Adam's momentum keeps a tensor moving for some 50 steps after its last gradient.
            return replace(made, every=20, fused="fused" in made.fault, sgd=False, rate=2e-3, weight_decay=0.1)
        case "bfloat16_norms_stuck":
            return replace(made, rate=5e-4)
        case "rate_far_too_high":
            return replace(made, rate=0.3, warm_up=0.5)
        case "rate_creeps_up":
            return replace(made, schedule="constant")
    return made


def plans(round_):
    """Each round has its own seeds and settings. Those before the reported one are for tuning, and lack one family."""
    families = [family for family in FAMILIES if round_ >= REPORTED_ROUND or family != HELD_OUT_FAMILY]
    for family in families:
        yield from (plan(family, None, number, round_) for number in range(_HEALTHY_RUNS[family]))
        if family not in PRETRAINED:
            yield from (
                replace(plan(family, None, f"long{every}", round_), every=every, saves=12) for every in (60, 120)
            )
        yield from (plan(family, fault, 0, round_) for fault, (where, _) in FAULTS.items() if family in where)
