"""Every page and the report in Chromium."""

import re
import shlex
from contextlib import closing

from monitor.web.access import DaemonMonitor, FolderHealth, Health
from tests.integration.web.browser import proxy
from tests.integration.web.conftest import move_to_sites
from tests.integration.web.history import (
    BROKEN,
    CLIENTS,
    COPIED,
    COPIER,
    DEAD,
    EXPERTS,
    FOLDER,
    LAYERS,
    POISONED,
    RESTARTED,
    RUINED,
    SOUND,
    VANDAL,
    model,
    save_step,
)
from tests.support.commands import ckptmon
from tests.support.daemon import query, save, weights


def walk_through_a_run(visitor):
    """From the overview, in the pages or in a report."""
    text = visitor.follow(BROKEN)
    assert "NaN or infinity" in text
    assert "Last good checkpoint: step 40" in text
    command = shlex.split(visitor.page.locator(".restore code:visible").inner_text())
    assert command[:7] == ["ckptmon", "restore", BROKEN, "restored-40", "--step", "40", "--state-dir"]
    assert visitor.page.locator(".prose:visible p").count() > visitor.page.locator(".prose pre").count() == 0
    series = {"Update size", "Weight norm", "Largest value", "Loss", "Learning rate", "findings"}
    assert {LAYERS[0], LAYERS[2], LAYERS[3], *series} <= set(visitor.chart_labels())
    assert visitor.hover_row(LAYERS[2]).startswith(f"{LAYERS[2]}step 30: 0.00")
    assert "Tensors by step" in visitor.click_row(LAYERS[0])
    text = visitor.click_row("<i>w")
    assert (POISONED in text, "non_finite" in text) == (True, True)
    assert {"NaN and infinite elements", "NaN"} <= set(visitor.chart_labels())
    counts, *sizes = visitor.figure("tensor", "data.map(trace => trace.y.slice(-2))")
    assert (counts, sizes) == ([256, 256], [[None, None]] * 6)
    visitor.follow(BROKEN)
    visitor.follow("Compare with another run")
    assert re.search(rf"A over B\s+{LAYERS[0]}\s+NaN from step 50\s+\S+\s+\u2013", visitor.follow(SOUND))
    assert {visitor.chart_labels().count(label) for label in (LAYERS[0], "Loss", "Learning rate")} == {2}


def walk_through_a_federation(visitor):
    assert "client_duplicate" in visitor.follow("runs/fl")
    assert {*CLIENTS, "C", "Share of the global step", "Residual"} <= set(visitor.chart_labels())
    assert CLIENTS[0] in visitor.follow("Round 2")
    visitor.follow("runs/fl")
    assert "the range of the other clients" in visitor.click_row(CLIENTS[0])
    assert "Weight in the global step" in visitor.chart_labels()


def test_the_pages(visitor, client):
    text = visitor.open(client.base_url)
    assert text.index(BROKEN) < text.index("runs/fl") < text.index(SOUND)
    walk_through_a_run(visitor)
    visitor.follow("ckptmon")
    walk_through_a_federation(visitor)


def test_a_run_that_ended_with_dead_experts_lists_and_maps_them_all(visitor, client):
    text = visitor.open(client.base_url.join(f"/run?stream={EXPERTS}"))
    assert "A part of the model does not train" in text
    assert sorted(visitor.page.locator(".tensors a").all_text_contents()) == [f"{name}.weight" for name in DEAD]
    assert {*DEAD, "Loss"} <= set(visitor.chart_labels())
    assert ("its range before" in text, "where it began" in text) == (True, True)
    assert "A part of the model does not train" in visitor.open(client.base_url.join("/run?stream=idle"))
    assert visitor.page.locator(".tensors a").all_text_contents() == [f"{DEAD[0]}.weight"]
    assert DEAD[0] in visitor.chart_labels()


def test_a_ruined_federation_from_its_model_to_the_layer_at_fault(visitor, client):
    text = visitor.open(client.base_url.join("/federation?federation=tri"))
    assert ("global model is not good" in text, "Last good global model: round 4" in text) == (True, True)
    assert "Reported loss before training" in visitor.chart_labels()
    assert "Next round" not in visitor.follow("Round 7")
    assert re.search(rf"Over the median\s+head\s+{VANDAL}.*Buffers.*bn", visitor.follow("Previous round"), re.S)
    assert visitor.page.locator("h1").inner_text() == "Round 6"
    assert visitor.page.locator(".xtick text").all_text_contents() == [f"ward-{letter}" for letter in "abcd"]
    assert visitor.page.locator(".ytick").all_text_contents()[0] == "head"
    visitor.follow(VANDAL)
    titles = visitor.page.locator("[data-key=evidence] .annotation-text").all_text_contents()
    assert titles == ["Round", "Update norm over the median", "Its loss before training"]
    assert "Its training loss" in visitor.chart_labels()


def test_a_zoom_is_in_the_address_and_a_chart_follows_a_rotation(visitor, client):
    visitor.open(client.base_url.join("/run?stream=sound"))
    page, axis = visitor.page, "_fullLayout.xaxis.range"
    whole, plot = visitor.figure("run", axis), page.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(plot["x"] + 0.3 * plot["width"], plot["y"] + 10)
    page.mouse.down()
    page.mouse.move(plot["x"] + 0.6 * plot["width"], plot["y"] + 10, steps=3)
    page.mouse.up()
    page.wait_for_url(re.compile("zoom="))
    visitor.open(page.url)
    assert [round(end) for end in visitor.figure("run", axis)] == [23, 41]
    page.get_by_role("button", name="Zoom out").click()
    page.set_viewport_size({"width": 375, "height": 700})
    page.locator(".main-svg[width^='3']").first.wait_for()
    assert (visitor.figure("run", axis), "zoom" in page.url) == (whole, False)


def test_filters_attempts_and_a_findings_link_on_a_dark_phone(visitor, client, recorded):
    visitor.page.set_viewport_size({"width": 375, "height": 700})
    visitor.page.emulate_media(color_scheme="dark")
    visitor.open(client.base_url)
    visitor.page.get_by_label("Name").fill("AGAIN")
    visitor.page.get_by_role("button", name="Filter").click()
    visitor.page.wait_for_url("**/?name=AGAIN")
    assert (RESTARTED in visitor.text(), SOUND in visitor.text()) == (True, False)
    visitor.follow(RESTARTED)
    assert {"40", "50", "60"} & set(visitor.page.locator(".xtick").all_text_contents()) == {"50", "60"}
    visitor.follow("Attempt 1")
    assert {"40", "50", "60"} & set(visitor.page.locator(".xtick").all_text_contents()) == {"40"}
    ((finding_id,),) = query(recorded, "select finding_id from finding_history where rule = 'non_finite'")
    assert FOLDER in visitor.open(client.base_url.join(f"/findings/{finding_id}"))
    assert "non_finite" in visitor.page.locator(".pointed-out").inner_text()


def test_the_report(visitor, recorded, tmp_path):
    ckptmon("report", "onerror", "sound", "runs/fl", "--output", tmp_path / "report.html", "--db", recorded)
    text = visitor.open((tmp_path / "report.html").as_uri())
    summary = r"Summary.*What happened\s+NaN or infinity.*Since step 50.*Go back to the checkpoint of step 40"
    assert re.match(summary, text, re.S)
    assert RESTARTED not in text
    walk_through_a_run(visitor)
    visitor.follow("ckptmon report")
    walk_through_a_federation(visitor)


def test_a_report_for_one_client_names_no_other(visitor, recorded, tmp_path):
    ((message,),) = query(recorded, "select message from finding_history where rule = 'client_duplicate'")
    assert COPIED in message
    ckptmon("report", COPIER, "-o", tmp_path / "site.html", "--db", recorded)
    text = visitor.open((tmp_path / "site.html").as_uri())
    assert (COPIER in text, "It concerns [another client]" in text) == (True, True)
    assert "Layers by round" in visitor.follow("Its updates by layer")
    views = (tmp_path / "site.html").read_text().partition("<main>")[2].partition("</main>")[0].replace(COPIER, "")
    assert [word for word in ("north", "south", "east", "west") if word in views.replace("least", "")] == []


def test_a_report_of_one_client_and_the_global_model_names_no_other_site(visitor, scratch, tmp_path):
    move_to_sites(scratch)
    ckptmon("ack", "--all", "--by", "Bo of clinic-a", "--note", "WardB agrees", "--db", scratch)
    ckptmon("report", VANDAL, f"{RUINED}/global", "-o", tmp_path / "site.html", "--db", scratch)
    assert "Go back to the global model of round 4" in visitor.open((tmp_path / "site.html").as_uri())
    assert "site [another site]" in visitor.follow(f"{RUINED}/global")
    views = (tmp_path / "site.html").read_text().partition("<main>")[2].partition("</main>")[0].replace("<wbr>", "")
    assert set(re.findall(r"\bward-?\w|clinic-\w|head-office", views, re.I)) == {VANDAL, "clinic-c"}


def test_an_empty_history_says_what_is_watched_and_skipped(visitor, serve, tmp_path):
    folder = FolderHealth("events", 0, 0, f"/data/{FOLDER}", {"<u>notes.zip": "it holds <i>no weights"})
    health = Health(0, 0, 1, True, 15, 0, {"data": folder}, {"sweep": "<img src=x> failed"})
    text = visitor.open(serve(f"{tmp_path}/new.db", DaemonMonitor(lambda: health, lambda: True)).base_url)
    for said in (f"Watching /data/{FOLDER}", "<u>notes.zip", "it holds <i>no weights", "sweep has stopped: <img"):
        assert said in text


def test_a_daemon_logs_its_pages_and_new_saves_appear_without_a_reload(visitor, daemon):
    (started,) = daemon.start().events("started")
    assert "No checkpoint has been recorded yet" in visitor.open(started["pages"])
    for step in (1, 2):
        save(daemon.root / f"step-{step}.safetensors", weights(step))
    daemon.wait_recorded(2)
    assert "too few to show" in visitor.follow("runs/step-N")
    page, field = visitor.page, visitor.page.get_by_label("First")
    page.set_viewport_size({"width": 800, "height": 400})
    page.get_by_text("The rows as a table").click()
    field.click()
    page.keyboard.type("1")
    page.evaluate("scrollBy(0, 60)")
    place = field.bounding_box()
    save(daemon.root / "step-3.safetensors", {name: values * float("nan") for name, values in weights(3).items()})
    page.locator("[data-key=run] .xtick").get_by_text("3", exact=True).first.wait_for()
    page.keyboard.type("2")
    assert ("At step 3" in visitor.text(), "NaN or infinity in the weights" in visitor.text()) == (True, True)
    assert (field.input_value(), abs(field.bounding_box()["y"] - place["y"]) <= 1) == ("12", True)


def test_an_incident_is_worked_on_postgres_through_tls_a_proxy_and_an_outage(visitor, serve, daemons, postgres):
    daemon, page = daemons(db=postgres.new_database()), visitor.page
    for step in (10, 20, 30):
        save_step(daemon.root, step, model(step) | ({POISONED: model(1)[POISONED] * float("nan")} if step > 20 else {}))
    daemon.once()
    token = ckptmon("token", "add", "ada", "--role", "operator", *daemon.options()).stdout.strip()
    with proxy(serve(daemon.db).base_url.port, "/tools/ckptmon/") as (url, is_answering):
        assert "Sign in" in visitor.open(f"{url}findings/1")
        assert "Last good checkpoint: step 20" in visitor.sign_in(token)
        (cookie,) = page.context.cookies()
        assert (cookie["path"], cookie["secure"], cookie["httpOnly"]) == ("/tools/ckptmon", True, True)
        assert token not in cookie["value"]
        assert "s3cret" not in page.content()
        page.get_by_label("Note").fill("<u>known, rolling back")
        afterwards = r"critical.*acknowledged by ada.*<u>known.*Last good checkpoint: step 20.*What was done"
        assert re.search(afterwards, visitor.press("Acknowledge"), re.S)

        notice = page.get_by_role("status")
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        is_answering.clear()
        notice.get_by_text("does not answer").wait_for()
        assert 0 < notice.bounding_box()["y"] < 100
        is_answering.set()
        postgres.stop()
        try:
            notice.get_by_text("the database is away").wait_for()
            assert "The database is away" in visitor.open(page.url)
        finally:
            postgres.start()
        page.get_by_text("Last good checkpoint: step 20").wait_for()
        assert [fault for fault in visitor.faults if "status of 503 " not in fault] == []

        with closing(page.context.new_page()) as other_tab:
            other_tab.goto(url)
            other_tab.get_by_role("button", name="Sign out").click()
            other_tab.get_by_label("Token").wait_for()
        page.bring_to_front()
        notice.get_by_text("you are signed out").wait_for()
        assert "Sign in" in visitor.open(url)
    # The browser logs each refused request for news. The sign-in page asks for none, so no more can follow.
    visitor.faults[:] = [fault for fault in visitor.faults if not re.search("status of (401|503) ", fault)]
