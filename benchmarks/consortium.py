"""A consortium that trains a BatchNorm CNN on scikit-learn's digits with Flower's own strategies, in one process.

Only the transport is ours. A consortium can be copied between rounds, so that a fault can branch off an honest run.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import numpy as np
import torch
from flwr import app
from flwr.serverapp import strategy as strategies
from sklearn.datasets import load_digits
from torch import nn

from monitor.hooks import save_flower_rounds

torch.set_num_threads(1)
torch.backends.mkldnn.enabled = False  # its set-up costs more than these tiny convolutions
logging.getLogger("flwr").setLevel(logging.ERROR)
with suppress(ImportError):  # Flower 1.32 has no task identity; in later versions its runtime would set one
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1

VARIANTS = (
    "plain",
    "dominant site",
    "a site joins",
    "more local epochs",
    "rate decay",
    "FedProx",
    "FedAdam",
    "FedBN",
    "personal heads",
    "LoRA",
)
CHANGE_ROUND = 8
"""When a site joins, or when all go from one local epoch to the three that site 2 has trained for from the start."""
RATES = {"sgd": 0.05, "momentum": 0.02, "adam": 0.002}
TEST_EXAMPLES = 397

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Setup:
    seed: int
    sites: int
    variant: str = "plain"
    dirichlet: float = 0.5
    optimizer: str = "momentum"


@dataclass(frozen=True)
class Fault:
    kind: str
    site: int
    start: int
    partner: int | None = None
    """For `collusion`: the site whose data it trains on."""


@dataclass(frozen=True)
class Round:
    number: int
    sent: dict[str, Weights]
    examples: dict[str, int]
    model: Weights


def site_name(site: int) -> str:
    return f"site-{site}"


class Network(nn.Module):
    def __init__(self, lora: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 16, 3, bias=False), nn.BatchNorm2d(16)
        self.head = nn.Linear(256, 10)
        self.lora = lora
        if lora:
            self.requires_grad_(False)
            self.lora_A, self.lora_B = nn.Linear(256, 6, bias=False), nn.Linear(6, 10, bias=False)
            nn.init.zeros_(self.lora_B.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu())).relu().flatten(1)
        return self.head(features) + (self.lora_B(self.lora_A(features)) if self.lora else 0)


@cache
def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    digits = load_digits()
    return torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)


def _split(setup: Setup, rng: np.random.Generator) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Each site's examples, largest site first, and the test set. Sites differ in size and in classes."""
    labels = _digits()[1].numpy()
    test, left = np.split(rng.permutation(len(labels)), [TEST_EXAMPLES])
    shares = np.sort(2 ** rng.uniform(-1, 1, setup.sites))[::-1]
    if setup.variant == "dominant site":
        shares[0] = (4 if setup.sites < 10 else 1) * shares[1:].sum()  # 80% of the data, or half among many
    sizes = (shares / shares.sum() * len(left)).astype(int)
    shards = {}
    for site in range(setup.sites, 0, -1):
        odds = rng.dirichlet(np.full(10, setup.dirichlet))[labels[left]] + 1e-6
        shards[site] = rng.choice(left, sizes[site - 1], replace=False, p=odds / odds.sum())
        left = np.setdiff1d(left, shards[site])
    return shards, test


class Consortium:
    """Stands in for Flower's `Grid`: it knows the nodes, and answers the strategy's messages."""

    def __init__(self, setup: Setup, fault: Fault | None = None, absent: int | None = None) -> None:
        self.setup, self.fault, self.absent, self.number = setup, fault, absent, 0
        torch.manual_seed(setup.seed)
        self.network = Network(setup.variant == "LoRA")
        self.shards, self.test = _split(setup, np.random.default_rng(setup.seed))
        self.models = [self._weights()]
        self.local: dict[int, Weights] = {}
        if setup.variant == "FedAdam":
            self.strategy = strategies.FedAdam(eta=0.01)
        else:
            self.strategy = strategies.FedProx(proximal_mu=0.1) if setup.variant == "FedProx" else strategies.FedAvg()

    def save_rounds(self, folder: Path, screen: bool = False) -> None:
        save_flower_rounds(self.strategy, folder, screen=screen)

    def get_node_ids(self) -> list[int]:
        waiting = self.setup.variant == "a site joins" and self.number < CHANGE_ROUND
        return [site for site in range(1, self.setup.sites + 1 - waiting) if site != self.absent]

    def advance(self) -> Round:
        self.number += 1
        messages = self.strategy.configure_train(self.number, _record(self.models[-1]), app.ConfigRecord(), self)
        replies = [self._reply(each) for each in sorted(messages, key=lambda each: each.metadata.dst_node_id)]
        contents = {site_name(reply.metadata.src_node_id): reply.content for reply in replies}
        sent = {name: _arrays(content["arrays"]) for name, content in contents.items()}
        examples = {name: content["metrics"]["num-examples"] for name, content in contents.items()}
        counted = [reply for reply in replies if self._fault_at(reply.metadata.src_node_id) != "dropped"]
        model = _arrays(self.strategy.aggregate_train(self.number, counted)[0])
        if self.fault and (self.fault.kind, self.fault.start) == ("tampered", self.number):
            layer = "lora_A.weight" if self.setup.variant == "LoRA" else "head.weight"
            noise = _noise_like(model[layer] - self.models[-1][layer], np.random.default_rng(self.setup.seed))
            model[layer] = model[layer] + noise
        self.models.append(model)
        return Round(self.number, sent, examples, model)

    def accuracy(self) -> float:
        images, labels = _digits()
        self._load(self.models[-1])
        with torch.no_grad():
            return float((self.network.eval()(images[self.test]).argmax(1) == labels[self.test]).float().mean())

    def _fault_at(self, site: int) -> str | None:
        return self.fault.kind if self.fault and self.fault.site == site and self.number >= self.fault.start else None

    def _reply(self, message: app.Message) -> app.Message:
        site, given = message.metadata.dst_node_id, _arrays(message.content["arrays"])
        kind, rng = self._fault_at(site), np.random.default_rng([self.setup.seed, self.number, site])
        start = self._starting_point(site, given, kind)
        examples = self.shards[self.fault.partner if kind == "collusion" else site]
        longer = self.setup.variant == "more local epochs" and (site == 2 or self.number >= CHANGE_ROUND)
        batches = [
            batch
            for _ in range(3 if longer else 1)
            for batch in np.array_split(rng.permutation(examples), max(2, len(examples) // 32))
        ]
        trained = self._train(start, batches, kind, message.content["config"].get("proximal-mu", 0))
        self.local[site] = trained
        sent = _spoil(kind, given, trained, rng)
        if self.setup.variant == "FedBN":
            sent = {name: value for name, value in sent.items() if not name.startswith("bn")}
        metrics = app.MetricRecord({"num-examples": len(examples) * (50 if kind == "claims" else 1)})
        return app.Message(app.RecordDict({"arrays": _record(sent), "metrics": metrics}), reply_to=message)

    def _starting_point(self, site: int, given: Weights, kind: str | None) -> Weights:
        own = self.local.get(site, self.models[0])
        if kind == "stale":
            return own | self.models[max(0, self.fault.start - 2)]
        if kind == "lagging":
            return own | self.models[max(0, self.number - 3)]
        if kind == "never loads":
            return own
        kept = {"FedBN": "bn", "personal heads": "head"}.get(self.setup.variant, ())
        return own | {name: value for name, value in given.items() if not name.startswith(kept)}

    def _train(self, start: Weights, batches: list[np.ndarray], kind: str | None, proximal: float) -> Weights:
        variant, (images, labels) = self.setup.variant, _digits()
        rate = RATES[self.setup.optimizer] * (10 if kind == "rate" else 1)
        if variant == "rate decay":
            rate *= 0.95**self.number * (0.2 if self.number >= 12 else 1)
        self._load(start)
        weights = [each for each in self.network.train().parameters() if each.requires_grad]
        anchors = [each.detach().clone() for each in weights]
        if self.setup.optimizer == "adam":
            optimizer = torch.optim.Adam(weights, rate, fused=True)
        else:
            optimizer = torch.optim.SGD(weights, rate, momentum=0.9 * (self.setup.optimizer == "momentum"), fused=True)
        for batch in batches:
            inputs = _PREPROCESSING.get(kind, lambda pixels: pixels)(images[batch])
            targets = (labels[batch] + 1) % 10 if kind == "labels" else labels[batch]
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.network(inputs), targets).backward()
            for weight, anchor in zip(weights, anchors, strict=True) if proximal else ():
                weight.grad += proximal * (weight.detach() - anchor)
            optimizer.step()
        return self._weights()

    def _load(self, weights: Weights) -> None:
        self.network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)

    def _weights(self) -> Weights:
        return {name: value.numpy().copy() for name, value in self.network.state_dict().items()}


_PREPROCESSING: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    "unscaled": lambda pixels: pixels * 16,
    "standardised": lambda pixels: (pixels - 0.305) / 0.376,
}


def _spoil(kind: str | None, given: Weights, trained: Weights, rng: np.random.Generator) -> Weights:
    """Faults that alter the reply after training. They leave BatchNorm's statistics as training made them."""
    updates = {name: trained[name] - given[name] for name in given if name.endswith(("weight", "bias"))}
    if kind == "flip":
        return trained | {name: (given[name] - update).astype("f4") for name, update in updates.items()}
    if kind == "noise":
        return trained | {name: (given[name] + _noise_like(u, rng)).astype("f4") for name, u in updates.items()}
    if kind == "NaN":
        return trained | {"conv2.weight": trained["conv2.weight"] * np.float32("nan")}
    return trained


def _noise_like(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.normal(0, np.sqrt(np.mean(values**2)), values.shape).astype(values.dtype)


def _record(weights: Weights) -> app.ArrayRecord:
    return app.ArrayRecord({name: app.Array(np.asarray(value)) for name, value in weights.items()})


def _arrays(record: app.ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in record.items()}
