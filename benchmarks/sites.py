"""What many sites cost a real `ckptmon serve`, over TLS.

    python -m benchmarks.sites [--sites 100] [--rounds 12] [--only sqlite|postgres]

Each simulated site sends one batch a round: ten clients and the global model, each with a sketch and the rows of
50 tensors. One client's update becomes 20 times as long near the end. In the last round, one more site floods the
server with full batches. Bodies are made before the clock starts.
"""

import argparse
import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from statistics import median

import httpx
import numpy as np
import psutil
import trustme

from benchmarks.common import MIB, report, scratch, seconds
from monitor.daemon.uploader import LIMITS
from monitor.diff.sketch import SKETCH_SIZE
from monitor.sites.protocol import MAX_TENSOR_ROWS, ROUTE, TENSORS_IN_A_PART, Batch
from monitor.store import address, tokens
from monitor.store.database import Database
from tests.support.postgres import Postgres
from tests.support.sites import Upstream

CLIENTS, TENSORS, AT_ONCE = 10, 50, 8
FIGURES = ("max_abs_diff", "mean_abs_diff", "l2_distance", "relative_change", "cosine_similarity", "new_norm")


def tensor_rows(random, size):
    same = {"kind": 3, "role": 0, "changed_elements": 4096, "old_shape": [64, 64], "new_shape": [64, 64]}
    return [
        {"name": f"layers.{index}.weight", **same, **dict(zip(FIGURES, values, strict=True))}
        for index, values in enumerate(random.random((size, len(FIGURES))).tolist())
    ]


def sketch(client, number, norm):
    """Half of it is the client's own direction, and half is new in each round."""
    direction = sum(np.random.default_rng(seed).standard_normal(SKETCH_SIZE) for seed in ([client], [client, number]))
    return {"norm": norm, "direction": (direction / np.linalg.norm(direction)).round(10).tolist()}


def records(site, number, is_faulty=False, federation="trial"):
    """Stream 0 is the global model."""
    made = {kind: [] for kind in ("streams", "checkpoints", "updates", "states", "diffs")}
    now, random = time.time(), np.random.default_rng([site, number])
    counts = {"added": 0, "removed": 0, "shape_changed": 0, "value_changed": TENSORS, "unchanged": 0}
    for stream in range(CLIENTS + 1):
        client, row = (f"site{site}-{stream}" if stream else None), number * 100 + stream
        name, norm = f"{federation}/{client or 'global'}", 20.0 if is_faulty and stream == 1 else 1.0
        place = {"name": name, "folder": federation, "home": name, "alias_rank": 0, "client": client}
        made["streams"].append({"id": stream, **place, "federation": federation, "is_shared": True})
        file = {"path": f"{name}/round-{number}.pt", "fingerprint": f"{stream and site}_{row}", "status": "ok"}
        made["checkpoints"].append({"id": row, "stream": stream, "epoch": 0, "step": number, "seen_at": now, **file})
        update = sketch(stream and site * 100 + stream, number, norm)
        made["updates"].append({"checkpoint": row, "round": number, "state": "ready", "sketch": update})
        latest = {"step": number, "at": now, "l2_distance": norm}
        made["states"].append({"stream": stream, "head": row, "active_at": now, "latest": latest})
        summary = {"created_at": now, "total_changed_elements": 4096 * TENSORS, "l2_distance": norm, **counts}
        made["diffs"].append({"checkpoint": row, "summary": summary, "tensors": tensor_rows(random, TENSORS)})
    return made


class Site:
    def __init__(self, server, secret):
        headers = {"Authorization": f"Bearer {secret}", "Content-Encoding": "gzip"}
        self.client = httpx.Client(
            base_url=server.url, headers=headers, verify=server.verify, trust_env=False, timeout=120, limits=LIMITS
        )
        self.receipt = {}
        self.post(self.body())

    def body(self, **fields):
        after = self.receipt.get("applied", 0)
        position = {key: self.receipt.get(key) for key in ("history", "verdicts_digest")}
        position |= {"after": after, "sequence": after + 1 if fields else 0, "caught_up": True}
        batch = Batch(version=1, sent_at=time.time(), **position, **fields)
        return gzip.compress(batch.model_dump_json(exclude_defaults=True).encode(), 3)

    def post(self, body):
        answer = self.client.post(ROUTE, content=body)
        if answer.status_code != 429:
            self.receipt = answer.raise_for_status().json()
            assert not self.receipt["refused"], self.receipt
        return answer.status_code


def flood(site, done):
    """Sends full batches, and does not heed Retry-After."""
    site.post(site.body(**(first := records(10**6, 1, federation="other"))))
    rows = tensor_rows(np.random.default_rng(0), TENSORS_IN_A_PART)
    parts = [first["diffs"][n] | {"tensors": rows} for n in range(MAX_TENSOR_ROWS // TENSORS_IN_A_PART)]
    body = None
    while not done.wait(0.01):
        body = body or site.body(streams=first["streams"], diffs=parts)
        body = body if site.post(body) == 429 else None


def size_of(server):
    if server.db.startswith("sqlite"):
        return server.sql("select page_count * page_size from pragma_page_count, pragma_page_size")[0][0]
    return server.sql("select pg_database_size(current_database())")[0][0]


def add_tokens(server, site_count):
    with closing(Database(address.parse(server.db))) as database:
        database.migrate()
        with database.writing() as connection:
            return [tokens.add(connection, f"site{n}", tokens.TokenRole.SITE, 0) for n in range(site_count)]


def measure(server, site_count, rounds):
    secrets = add_tokens(server, site_count + 1)
    viewer = server.token("viewer", "--role", "read")
    process = psutil.Process(server.start().process.pid)
    *sites, flooder = (Site(server, secret) for secret in secrets)
    flooder.post(flooder.body())  # the first round waits until each site has said what it has
    numbers, pool = count(1), ThreadPoolExecutor(AT_ONCE)

    def cpu():
        return sum(process.cpu_times()[:2])

    def call_all():
        list(pool.map(lambda site: site.post(site.body()), sites))

    def play_round(before_sending=lambda: None):
        number = next(numbers)
        bodies = [site.body(**records(n, number, n == 0 and number > rounds - 3)) for n, site in enumerate(sites)]
        before_sending()
        started, used = time.perf_counter(), cpu()
        assert set(pool.map(Site.post, sites, bodies)) == {200}
        uploaded, used_for_uploads = time.perf_counter(), cpu() - used
        call_all()  # says that each site has nothing more
        used = cpu()
        server.wait_sql("select 1 from round_history where round = :number", number=number)
        return uploaded - started, used_for_uploads, time.perf_counter() - uploaded, cpu() - used, len(bodies[0])

    play_round()
    size = size_of(server)
    upload, upload_cpu, verdict, judge_cpu, sent = map(median, zip(*(play_round() for _ in range(rounds)), strict=True))
    report("A site sends, a round", f"{sent / 1024:.0f} KiB")
    report("All sites upload a round", f"{upload:.1f} s; {upload_cpu:.1f} s of the server's CPU")
    report("From then to the verdict", f"{verdict:.1f} s; {judge_cpu:.1f} s of CPU")
    report("The database grows, a round", f"{(size_of(server) - size) / rounds / MIB:.1f} MiB")
    used = cpu()
    call_all()
    report("An idle site's call", f"{1000 * (cpu() - used) / site_count:.1f} ms of CPU")
    report("A scrape", f"{median(seconds(lambda: server.request('GET', '/metrics', viewer)) for _ in range(3)):.2f} s")
    report("Memory", f"{process.memory_info().rss / MIB:.0f} MiB")
    done = threading.Event()
    flooding = threading.Thread(target=flood, args=(flooder, done), daemon=True)
    report("A round's upload while a site floods", f"{play_round(flooding.start)[0] / upload:.2f} times as long")
    done.set()
    flooding.join()
    report("Findings", server.sql("select rule, client, count(*) from finding_history group by 1, 2"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["sqlite", "postgres"]:
        print(f"\n### {kind}")
        with scratch() as folder, ExitStack() as stack:
            db = stack.enter_context(Postgres()).new_database() if kind == "postgres" else None
            server = Upstream(folder, db, "federation.grace_seconds = 0.5\n", trustme.CA())
            stack.callback(server.kill)
            measure(server, options.sites, options.rounds)


if __name__ == "__main__":
    main()
