"""Trains the runs of a round that a folder does not have yet."""

import json
import shutil
import time
import warnings

from benchmarks.health.plans import plans


def run_folder(root, plan):
    return root / ("frozen" if plan.has_frozen_layer else "runs") / plan.name


def losses_file(root, plan):
    return root / "losses" / f"{plan.name}.json"


def train_missing(root, round_):
    missing = [plan for plan in plans(round_) if not losses_file(root, plan).exists()]
    if not missing:
        return
    import torch

    from benchmarks.health import with_lightning, with_trainer

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    (root / "losses").mkdir(parents=True, exist_ok=True)
    for plan in missing:
        started, folder = time.process_time(), run_folder(root, plan)
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(plan.seed)
        losses = (with_lightning if plan.family in ("ema", "cnn") else with_trainer).train(plan, folder)
        losses_file(root, plan).write_text(json.dumps(losses))
        seconds = time.process_time() - started
        print(f"{plan.name}: loss {losses[0]:.2f} to {losses[-1]:.2f}, {seconds:.1f} CPU s", flush=True)
