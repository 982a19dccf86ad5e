"""What a real training job loses to the callback and its monitor, on the cores that they share."""

import time

import numpy as np
import psutil
import torch
import transformers

from benchmarks.common import report, scratch
from monitor.hooks import HuggingFaceCallback
from tests.support.daemon import query

_SAVE_SECONDS = 60


def children_cpu():
    """Seconds, with those of the readers that have ended."""
    return sum(sum(each.cpu_times()[:4]) for each in psutil.Process().children(recursive=True))


class Clock(transformers.TrainerCallback):
    """Saves at the start of a minute that it times. The monitor has judged one save a minute before."""

    def __init__(self):
        self.began, self.first, self.ends = time.perf_counter(), None, []

    def on_step_end(self, args, state, control, **_):
        now = time.perf_counter()
        control.should_save = state.global_step == 1
        self.ends += [now] if now - self.began > _SAVE_SECONDS else []
        if self.first is None and now - self.began > _SAVE_SECONDS:
            self.first, control.should_save, self.cpu = now, True, -children_cpu()
        elif self.first and now - self.first > _SAVE_SECONDS:
            self.cpu += children_cpu()
            control.should_training_stop = True


class Timed(HuggingFaceCallback):
    spent = 0.0

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        if not name.startswith(("on_step", "on_save")):
            return found

        def timed(*words, **options):
            started = time.perf_counter()
            result = found(*words, **options)
            self.spent += time.perf_counter() - started
            return result

        return timed


def train(is_watched):
    """The timed minute's steps a second, those times its median step, the callback's seconds and the monitor's CPU.

    The second figure does not drift with the machine's speed. It shows what is lost around a save, but no steady load.
    """
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8192, n_positions=64, n_embd=384, n_layer=4, n_head=6)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (4096, 64))]
    with scratch() as folder:
        quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
        saves = {"save_steps": 10**6, "save_total_limit": 2, "max_steps": 10**6}
        args = transformers.TrainingArguments(folder / "run", per_device_train_batch_size=4, **quiet, **saves)
        clock, watcher = Clock(), Timed(state_dir=folder / "state")
        callbacks = [clock, watcher] if is_watched else [clock]
        transformers.Trainer(
            transformers.GPT2LMHeadModel(config), args, train_dataset=data, callbacks=callbacks
        ).train()
        if is_watched:
            assert len(query(f"sqlite:///{folder}/state/history.db", "select 1 from diff_history")) >= 2
        steps = np.diff(clock.ends)
        return 1 / steps.mean(), np.median(steps) / steps.mean(), watcher.spent, clock.cpu


if __name__ == "__main__":
    order = np.array([False, True, True, False, False, True])
    turns = np.array([train(is_watched) for is_watched in order])
    for column, what in enumerate(("steps a second", "the same, times the median step")):
        watched, alone = turns[order, column], turns[~order, column]
        report(what, f"{watched.mean() / alone.mean():.3f} times: {watched.round(3)} watched, {alone.round(3)} alone")
    spent, cpu = turns[order, 2:].mean(axis=0)
    report("time inside the callback", f"{spent / (2 * _SAVE_SECONDS):.2%} of the training")
    report("CPU of the monitor and its readers", f"{cpu:.1f} s in that minute")
