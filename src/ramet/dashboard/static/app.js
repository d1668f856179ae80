// The entry point of the page. It draws the view that the URL names, and polls the server to keep it up to date.
//
// A view is a function that takes the selected runs, as the route api/run describes them, and returns an object with:
//   page       what to show, as nodes of dom.js
//   shortcuts  (optional) a function for each keyboard key that the view handles
//   indexed    (optional) the share of the run's files that the server had read when it answered

import { fetchJson } from "./api.js";
import { h, patch } from "./dom.js";
import { episodeView } from "./episode.js";
import { episodesView } from "./episodes.js";
import { badge, progressBar } from "./format.js";
import { metricsView } from "./metrics.js";
import { overviewView } from "./overview.js";
import { configView, runsView } from "./runs.js";
import { currentView, freshLink, link, param, paramValues } from "./url.js";

const VIEWS = {
  runs: runsView,
  overview: overviewView,
  metrics: metricsView,
  episodes: episodesView,
  episode: episodeView,
  config: configView,
};
const TABS = ["overview", "metrics", "episodes", "config"];
const POLL_MS = 2000;

/** What is on the screen: the result of `loadScreen`, and the `place` that it was drawn for. */
let current = { runs: [], page: null, shortcuts: {}, indexed: 1 };
let pollTimer;
let latestRefresh = 0;
const scrollByPlace = new Map();

/** Load and draw the current view, and schedule the next refresh. */
async function refresh() {
  clearTimeout(pollTimer);
  const thisRefresh = ++latestRefresh;
  const place = currentPlace();
  let next;
  try {
    next = await loadScreen();
  } catch (error) {
    // If the reader has not moved, the old content stays under the error message.
    const content = place === current.place ? current : { runs: [] };
    next = { ...content, version: null, indexed: 1, problem: error.message };
  }
  if (thisRefresh !== latestRefresh) return; // The reader has navigated while the server was answering.

  const hasMoved = place !== current.place;
  if (hasMoved) scrollByPlace.set(current.place, scrollY);
  if (next !== current) patch(document.body, layout(next));
  if (hasMoved) scrollTo(0, scrollByPlace.get(place) ?? 0);
  current = next;
  current.place = place;
  if (!document.hidden) pollTimer = setTimeout(refresh, current.indexed < 1 ? 0 : POLL_MS);
}

/** Return a key for the parts of the URL that have a scroll position of their own. The filter is not among them. */
function currentPlace() {
  const runs = currentView() === "runs" ? [] : paramValues("run");
  return JSON.stringify([currentView(), param("id"), param("page"), runs]);
}

/** Fetch the selected runs, and build the view. Return `current` itself if nothing has changed. */
async function loadScreen() {
  const url = location.hash;
  const runs = await Promise.all(paramValues("run").map((run) => fetchJson("run", { run })));
  const viewName = runs.length && Object.hasOwn(VIEWS, currentView()) ? currentView() : "runs";
  const version = JSON.stringify([url, runs.map((run) => [run.updated, run.status])]);
  // The list of runs is always rebuilt, since it also shows runs that are not selected.
  if (version === current.version && current.indexed === 1 && viewName !== "runs") return current;

  const { page, shortcuts = {}, indexed = 1 } = await VIEWS[viewName](runs);
  return {
    runs: viewName === "runs" ? [] : runs,
    version,
    page,
    shortcuts,
    indexed: Math.min(indexed, ...runs.map((run) => run.indexed)),
  };
}

/** Put the top bar and any error message around a view's page, and set the window's title. */
function layout({ runs, page, indexed, problem }) {
  const title = runs.map((run) => run.title).join(", ");
  document.title = title ? `${title} · ramet` : "ramet";
  const home = freshLink("runs", { run: runs.length > 1 ? paramValues("run") : null });
  const topBar = h(
    "header.top",
    h("a.home", { href: home }, h("img", { src: "static/icon.svg", alt: "" }), "ramet"),
    title && [h("b.title", title), runs.length === 1 && badge(runs[0].status), h("nav.tabs", TABS.map(tab))],
    indexed < 1 && h("span.reading.muted", "Reading", progressBar(indexed)),
  );
  return [topBar, problem && h("div.problem", { role: "alert" }, problem), h("main", { key: currentView() }, page)];
}

function tab(name) {
  const activeTab = currentView() === "episode" ? "episodes" : currentView();
  return h("a", { href: link(name), "aria-current": name === activeTab && "page" }, name);
}

function focusSearch() {
  document.querySelector("input[type=search]")?.focus();
}

function onKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
  if (isTyping) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const action = event.key === "/" ? focusSearch : current.shortcuts?.[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
}

addEventListener("keydown", onKeyDown);
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
history.scrollRestoration = "manual";
refresh();
