// Hands each view's figures to Plotly, keeps a live page up to date, and switches between the views of a report.
"use strict";

const POLL_MS = 2000;
// After a slow answer, wait this many times as long, so that an open page takes little of the daemon's time.
const POLL_BACKOFF = 10;
const PLOT_CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset" };
const plotlyUrl = document.currentScript.dataset.plotly;
const main = document.querySelector("main");
const isReport = document.body.classList.contains("report");
let plotlyLoaded = window.Plotly ? Promise.resolve() : null;

function loadPlotly() {
  plotlyLoaded ??= new Promise((onload, onerror) =>
    document.head.append(Object.assign(document.createElement("script"), { src: plotlyUrl, onload, onerror })),
  );
  return plotlyLoaded;
}

function followRowLink(event) {
  const point = event.points[0];
  const link = point.data.meta?.links?.[Math.round(point.y)];
  if (link && (!isReport || document.querySelector(link))) location.assign(link);
}

async function drawCharts(root) {
  for (const chart of root.querySelectorAll(".chart")) {
    await loadPlotly();
    const { data, layout, narrow } = JSON.parse(chart.nextElementSibling.textContent);
    if (chart.clientWidth < 480) {
      layout.font.size = 10;
      for (const [axis, changes] of Object.entries(narrow)) Object.assign(layout[axis], changes);
    }
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // a finger scrolls the page
    await Plotly.react(chart, data, layout, PLOT_CONFIG);
    chart.removeAllListeners("plotly_click");
    chart.on("plotly_click", followRowLink);
    chart.dataset.drawn = "";
  }
}

function showAges() {
  const format = new Intl.RelativeTimeFormat("en", { style: "short" });
  const units = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
  for (const time of main.querySelectorAll("time")) {
    const seconds = Math.max(1, (Date.now() - Date.parse(time.dateTime)) / 1000);
    const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? units.at(-1);
    const text = format.format(-Math.floor(seconds / length), unit);
    if (time.textContent !== text) time.textContent = text;
  }
}

// The charts keep their zoom, opened sections stay open, and a form that is being filled in stays as it is.
async function replaceContent(page) {
  const fresh = page.querySelector("main");
  const old = new Map([...main.querySelectorAll("[data-key]")].map((element) => [element.dataset.key, element]));
  const focused = document.activeElement;
  const form = focused.closest("main form");
  if (form) fresh.querySelector("form")?.replaceWith(form);
  for (const element of fresh.querySelectorAll("[data-key]")) {
    const before = old.get(element.dataset.key);
    if (before?.matches(".chart")) {
      before.style.minHeight = element.style.minHeight;
      element.replaceWith(before);
    } else if (before) {
      element.open = before.open;
    }
  }
  main.replaceChildren(...fresh.childNodes);
  main.dataset.version = fresh.dataset.version;
  if (form) focused.focus({ preventScroll: true });
  for (const element of old.values()) if (element.matches(".chart") && !element.isConnected) window.Plotly?.purge(element);
  showAges();
  await drawCharts(main);
}

async function poll() {
  const started = performance.now();
  let answered = started;
  if (!document.hidden) {
    let isCurrent = false;
    try {
      const headers = { "If-None-Match": `"${main.dataset.version}"` };
      const response = await fetch(location.href, { headers, cache: "no-store", signal: AbortSignal.timeout(60000) });
      answered = performance.now();
      if (response.ok) await replaceContent(new DOMParser().parseFromString(await response.text(), "text/html"));
      isCurrent = response.ok || response.status === 304;
    } catch {
      // The server cannot be reached; the badge says so.
    }
    document.getElementById("connection").hidden = isCurrent;
    showAges();
  }
  setTimeout(poll, Math.max(POLL_MS, POLL_BACKOFF * (answered - started)));
}

function showReportView() {
  const views = [...main.querySelectorAll("article")];
  const shown = views.find((view) => `#${view.id}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== shown;
  scrollTo(0, 0);
  drawCharts(shown);
}

// Browsers offer the clipboard only to secure pages. Elsewhere the command is selected, ready to be copied.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  const isCopied = await navigator.clipboard?.writeText(target.previousElementSibling.textContent).then(() => true, () => false);
  target.textContent = isCopied ? "Copied" : "Selected";
});

if (isReport) {
  for (const link of main.querySelectorAll('a[href^="#view-"]')) {
    if (!document.getElementById(link.hash.slice(1))) link.removeAttribute("href");
  }
  addEventListener("hashchange", showReportView);
  showReportView();
} else {
  showAges();
  drawCharts(main);
  if (main.dataset.version) setTimeout(poll, POLL_MS);
}
