// Draws the view that the URL names, and draws it again as the runs change.

import { h, patch } from "./dom.js";
import { episodesView } from "./episodes.js";
import { badge, meter } from "./format.js";
import { metricsView } from "./metrics.js";
import { overviewView } from "./overview.js";
import { all, ask, freshLink, link, param, view } from "./place.js";
import { configTable, runsView } from "./runs.js";
import { episodeView } from "./viewer.js";

// A view takes the chosen runs, and returns its page, or {page, keys, indexed}.
const VIEWS = {
  runs: runsView,
  overview: overviewView,
  metrics: metricsView,
  episodes: episodesView,
  episode: episodeView,
  config: configTable,
};
const TABS = ["overview", "metrics", "episodes", "config"];
const POLL_MS = 2000;

let shown = { runs: [], page: null, keys: {}, indexed: 1 };
let timer;
let latest = 0;
const scrollByPlace = new Map();

async function refresh() {
  clearTimeout(timer);
  const ticket = ++latest;
  const [url, place] = [location.hash, [view(), param("id"), param("page"), view() !== "runs" && all("run")].join(" ")];
  let next;
  try {
    next = await build(url);
  } catch (error) {
    next = { ...(place === shown.place ? shown : { runs: [] }), stamp: null, indexed: 1, problem: error.message };
  }
  if (ticket !== latest) return; // the reader has moved on
  const moved = place !== shown.place;
  if (moved) scrollByPlace.set(shown.place, scrollY);
  if (next !== shown) patch(document.body, frame(next));
  if (moved) scrollTo(0, scrollByPlace.get(place) ?? 0);
  shown = Object.assign(next, { place });
  if (!document.hidden) timer = setTimeout(refresh, shown.indexed < 1 ? 0 : POLL_MS);
}

async function build(url) {
  const runs = await Promise.all(all("run").map((run) => ask("run", { run })));
  const stamp = JSON.stringify([url, runs.map((run) => [run.updated, run.status])]);
  const name = runs.length && Object.hasOwn(VIEWS, view()) ? view() : "runs";
  if (stamp === shown.stamp && shown.indexed === 1 && name !== "runs") return shown;
  const built = await VIEWS[name](runs);
  const { page, keys = {}, indexed = 1 } = built.page ? built : { page: built };
  return {
    runs: name === "runs" ? [] : runs,
    stamp,
    page,
    keys,
    indexed: Math.min(indexed, ...runs.map((run) => run.indexed)),
  };
}

function frame({ runs, page, indexed, problem }) {
  const title = runs.map((run) => run.title).join(", ");
  document.title = title ? `${title} · ramet` : "ramet";
  const tabs = TABS.map((name) => {
    const current = view() === name || `${view()}s` === name;
    return h("a", { href: link(name), "aria-current": current && "page" }, name);
  });
  const home = freshLink("runs", { run: runs[1] ? all("run") : null });
  return [
    h(
      "header.top",
      h("a.home", { href: home }, h("img", { src: "static/icon.svg", alt: "" }), "ramet"),
      title && [h("b.title", title), !runs[1] && badge(runs[0].status), h("nav.tabs", tabs)],
      indexed < 1 && h("span.reading.muted", "Reading", meter(indexed)),
    ),
    problem && h("div.problem", { role: "alert" }, problem),
    h("main", { key: view() }, page),
  ];
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=checkbox]), select")) return event.key === "Escape" && event.target.blur();
  const action =
    event.key === "/" ? () => document.querySelector("input[type=search]")?.focus() : shown.keys?.[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
history.scrollRestoration = "manual";
refresh();
