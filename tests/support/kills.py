"""A daemon that is killed at random while it works, set against one that is left alone."""

import os
import random
import time

import numpy as np

from tests.support.daemon import save, weights

HISTORY = [
    "select stream, step, status, fingerprint from checkpoint_history order by 1, 2, 3",
    "select stream, old_step, step, tensor, kind, l2_distance from tensor_history order by 1, 3, 4",
    "select stream, step, rule, message from finding_history order by 1, 2, 3",
    "select client, step, update_norm, norm_ratio, weight from client_history order by 1, 2",
]
FILES_PER_SAVE = 7


def train(root, step):
    tensors = weights(step, 2000)
    if step % 7 == 0:
        tensors["head.bias"][0] = np.nan
    save(root / f"kept/step-{step}.safetensors", tensors)
    save(root / f"rotating/checkpoint-{step}/model.safetensors", weights(step, 50_000, seed=1))
    save(root / "single/model.safetensors", weights(step, 50_000, seed=2))
    for seed, name in enumerate("abc", 3):
        save(root / f"fl/clients/{name}/round-{step}.safetensors", weights(step, seed=seed + 10 * step))
    save(root / f"fl/global/round-{step}.safetensors", weights(step, seed=0))


def is_safe(daemon, step):
    """Whether each file of this save is in the database, so that the trainer may overwrite or delete it."""
    done = "select count(*) from checkpoint_history where step = :step"
    return daemon.wait_sql(done, step=step) == [(FILES_PER_SAVE,)]


def run(daemon, saves, kills=0, seed=0):
    """Returns the history. A kill comes while the daemon starts, or from 0 to 0.4 s after a save."""
    chance = random.Random(seed)
    daemon.config = "federation.grace_seconds = 0.2\nfederation.clients_save = 'weights'\nquiet_seconds = 0.1"
    victims = [chance.randint(1, saves) for _ in range(kills)]
    daemon.start()
    for step in range(1, saves + 1):
        train(daemon.root, step)
        for _ in range(victims.count(step)):
            time.sleep(chance.uniform(0, 0.4))
            daemon.kill()
            daemon.start(wait=chance.random() < 0.8)
        daemon.wait(lambda step=step: is_safe(daemon, step), f"save {step}")
        for path in daemon.root.glob(f"rotating/checkpoint-{step}/*"):
            os.remove(path)  # noqa: PTH107
    daemon.kill()
    daemon.once()
    return [daemon.sql(query) for query in HISTORY]


def snapshot_files(daemon):
    return sorted(path.name for path in daemon.state.glob("snapshots/*/files/*")), len(
        list(daemon.state.glob("snapshots/*"))
    )
