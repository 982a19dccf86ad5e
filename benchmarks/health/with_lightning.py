"""Runs of Lightning on scikit-learn's digits: a CNN with BatchNorm, and an MLP with an EMA copy."""

import copy
import logging
from collections import OrderedDict
from functools import cache, partial

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.health.faults import Injector


def _cnn():
    return OrderedDict(
        first=nn.Conv2d(1, 8, 3, padding=1),
        first_norm=nn.BatchNorm2d(8),
        first_relu=nn.ReLU(),
        middle=nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False),
        middle_norm=nn.BatchNorm2d(16),
        middle_relu=nn.ReLU(),
        flatten=nn.Flatten(),
        head=nn.Linear(256, 10),
    )


def _mlp():
    return OrderedDict(
        flatten=nn.Flatten(),
        first=nn.Linear(64, 64),
        norm=nn.LayerNorm(64),
        first_gelu=nn.GELU(),
        hidden=nn.Linear(64, 64),
        hidden_gelu=nn.GELU(),
        head=nn.Linear(64, 10),
    )


class Classifier(lightning.LightningModule):
    def __init__(self, plan):
        super().__init__()
        self.plan, self.losses, self.injector = plan, [], None
        self.net = nn.Sequential(_cnn() if plan.family == "cnn" else _mlp())
        self.ema = copy.deepcopy(self.net).requires_grad_(False) if plan.family == "ema" else None

    def configure_optimizers(self):
        optimizer, scheduler = self.injector.optimizer()
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_batch_start(self, batch, index):
        self.injector.before_step(self.global_step, self.trainer.optimizers[0])

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def optimizer_step(self, *arguments, **options):
        super().optimizer_step(*arguments, **options)
        if self.ema and self.plan.fault != "ema_never_moves":
            for average, parameter in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.lerp_(parameter.detach(), (0.1, 0.01, 0.001)[self.plan.seed % 3])


@cache
def _digits():
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    return torch.utils.data.TensorDataset(images, torch.tensor(digits.target))


def train(plan, folder):
    """Returns the loss of each step."""
    logging.disable(logging.WARNING)
    model = Classifier(plan)
    model.injector = Injector(plan, model, partial(Classifier, plan))
    saving = ModelCheckpoint(folder, every_n_train_steps=plan.every, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=plan.steps, callbacks=[saving], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(_digits(), 32, shuffle=True, drop_last=True))
    return model.losses
