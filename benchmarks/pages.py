"""How long the pages of a long run and of a large model take to open.

    python -m benchmarks.pages [--folder DIR] [--server-only]

SQL fills the real schema, and `ckptmon serve` runs as a process of its own. "Server" is the time to the last byte of
the HTML, with the processor time that the server used. "Drawn" is the time in Chromium until every chart is drawn:
in a new tab, which must compile Plotly's script, and again in that tab, as after a click on a link. Each is the median
of three, after one visit to the overview.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import psutil
from playwright.sync_api import BrowserContext, sync_playwright

from benchmarks.sql import runs
from monitor.store import address
from monitor.store.database import Database

TARGET_SECONDS = 2.0
CASES = {"2,000 saves of 500 tensors": (2000, 500, 10), "12 saves of 150,000 tensors": (12, 150_000, 2500)}
"""Saves, tensors, and tensors in a layer."""
VIEWS = {
    "run": "run?stream=llm",
    "layer": "run?stream=llm&layer=model.layers.2",
    "tensor": "tensor?stream=llm&tensor=model.layers.2.mlp.weight",
    "two runs": "compare?stream=llm&other=llm",
}
WHEN_DRAWN = """new Promise((resolve) => {
    const isDrawn = () => document.readyState !== "loading" && !document.querySelector(".chart:not([data-drawn])");
    const check = () => (isDrawn() ? resolve(performance.now()) : requestAnimationFrame(check));
    check();
})"""


def filled(folder: Path, saves: int, tensors: int, in_layer: int) -> Path:
    file = folder / f"history-{saves}-{tensors}.db"
    if not file.exists():
        with closing(Database(address.parse(str(file)))) as database:
            database.migrate()
            with database.writing() as connection:
                for sql in runs(1, saves, tensors, in_layer):
                    connection.exec_driver_sql(sql, execution_options={"no_parameters": True})
    return file


@contextmanager
def served(file: Path) -> Iterator[tuple[str, psutil.Process]]:
    options = ["--db", str(file), "--listen", "127.0.0.1:0", "--log-format", "json"]
    with subprocess.Popen([sys.executable, "-m", "monitor", "serve", *options], stderr=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stderr.readline())["pages"], psutil.Process(process.pid)
        finally:
            process.terminate()


def median_of_three(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    times = []
    for _ in range(3):
        started = clock()
        work()
        times.append(clock() - started)
    return statistics.median(times)


def seconds_until_drawn(browser: BrowserContext, url: str) -> list[float]:
    """In a new tab and again in it, by the page's own clock, which leaves out opening and closing the tab."""
    times = []
    with closing(browser.new_page()) as page:
        for visit in range(2):
            page.goto(f"{url}&visit={visit}", wait_until="commit")
            times.append(page.evaluate(WHEN_DRAWN) / 1000)
    return times


def measure(url: str, server: psutil.Process, browser: BrowserContext | None) -> str:
    with httpx.Client(trust_env=False, timeout=120) as client:

        def fetch() -> None:
            client.get(url).raise_for_status()

        seconds, used = median_of_three(fetch), median_of_three(fetch, lambda: sum(server.cpu_times()[:2]))
    drawn = ""
    if browser:
        new, again = map(statistics.median, zip(*(seconds_until_drawn(browser, url) for _ in range(3)), strict=True))
        drawn = f"   drawn in a new tab {new:5.2f} s, again {again:5.2f} s"
    return f"server {seconds:5.2f} s ({used:.2f} s of processor){drawn}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="Keep the databases here, and use them again.")
    parser.add_argument("--server-only", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptmon-pages-")))
        browser = None
        if not options.server_only:
            chromium = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
            browser = stack.enter_context(closing(chromium)).new_context()
        for title, sizes in CASES.items():
            print(title)
            with served(filled(folder, *sizes)) as (root, server):
                httpx.get(root, trust_env=False, timeout=120).raise_for_status()
                for name, route in VIEWS.items():
                    print(f"  {name:10}{measure(root + route, server, browser)}", flush=True)
    print(f"The target is under {TARGET_SECONDS:g} s until a run is drawn.")


if __name__ == "__main__":
    main()
