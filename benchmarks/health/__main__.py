"""`python -m benchmarks.health FOLDER`: train a round of runs into FOLDER, judge them, and print the results.

Runs that FOLDER already holds are not trained again. A round takes about 10 CPU minutes and 9 GB.
"""

import argparse
import json
import sqlite3
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.health.plans import BLOCKS, REPORTED_ROUND, plans
from benchmarks.health.report import Finding, report
from benchmarks.health.training import losses_file, train_missing


def configuration(root, runs):
    """The defaults, but for `tensors.frozen` where a run freezes a layer on purpose.

    `overdue` is off, since all runs have ended by the time they are judged.
    """
    lines = [
        'snapshot = "none"',
        "rules.overdue.enabled = false",
        "[[watch]]",
        f"path = {json.dumps(str(root / 'runs'))}",
    ]
    for plan in runs:
        if plan.has_frozen_layer:
            path, glob = str(root / "frozen" / plan.name), BLOCKS[plan.family][0] + "*"
            lines += ["[[watch]]", f"path = {json.dumps(path)}", f"tensors.frozen = {json.dumps(glob)}"]
    return "\n".join(lines)


def judge(root, runs):
    """The findings of each run, by its name."""
    by_name = {plan.name: plan for plan in runs}

    def run_of(stream):
        return next(by_name[part] for part in stream.split("/") if part in by_name)

    with TemporaryDirectory() as state:
        config = Path(state, "ckptmon.toml")
        config.write_text(configuration(root, runs))
        command = [sys.executable, "-m", "monitor", "run", "--once", "-c", config, "--state-dir", state]
        subprocess.run(command, check=True, capture_output=True)
        with closing(sqlite3.connect(Path(state, "history.db"))) as database:
            counts = database.execute("select stream, count(*) from diff_history group by 1").fetchall()
            columns = "stream, step, rule, severity, last_good_step, message"
            rows = database.execute(f"select {columns} from finding_history order by finding_id").fetchall()
    recorded = {run_of(stream).name: count for stream, count in counts}
    if incomplete := [plan.name for plan in runs if recorded.get(plan.name) != plan.saves]:
        sys.exit(f"Not all checkpoints were recorded: {incomplete}")
    findings = defaultdict(list)
    for stream, step, *rest in rows:
        findings[run_of(stream).name].append(Finding(step // run_of(stream).every, *rest))
    return findings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--round", type=int, default=REPORTED_ROUND, help="earlier rounds are for tuning")
    options = parser.parse_args()
    root, runs = options.folder.resolve() / str(options.round), list(plans(options.round))
    train_missing(root, options.round)
    losses = {plan.name: json.loads(losses_file(root, plan).read_text()) for plan in runs}
    print("\n".join(report(runs, judge(root, runs), losses)))


main()
