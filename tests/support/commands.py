"""Running the real command, and waiting for conditions."""

import json
import shutil
import socket
import subprocess
import sys
import time

import pytest

CKPTMON = [sys.executable, "-m", "monitor"]


def ckptmon(*args, exits=0, **options):
    done = subprocess.run([*CKPTMON, *map(str, args)], capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == exits, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def ckptmon_json(*args, exits=0, **options):
    return json.loads(ckptmon(*args, "--json", exits=exits, **options).stdout)


def wait_for(condition, what="the condition", timeout=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
