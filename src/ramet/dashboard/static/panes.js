// Lays out charts for the overview, the metrics view and the list of runs, and fetches their data.
//
// A pane is one chart with its caption, given as {title, keys}. It has a line for each metric key in each selected run.
// A section is a group of panes that can be folded, given as {title, panes}.

import { fetchJson } from "./api.js";
import "./chart.js";
import { h } from "./dom.js";
import { formatNumber, seriesColor, swatch } from "./format.js";
import { currentFilter, param, paramValues, toggledValue, updateParams } from "./url.js";

/** The keys are sent in the URL of a request, whose length is limited. */
const KEYS_PER_REQUEST = 100;

/** Return the sorted metric keys of these runs, without those of a kind or source that the filter excludes. */
export function metricKeys(runs) {
  const keys = new Set(runs.flatMap((run) => Object.keys(run.keys)));
  return [...keys].filter(passesFilter).sort();
}

function passesFilter(key) {
  const [kind, source, name] = key.split("/");
  const belongsToSource = name && ["train", "eval"].includes(kind);
  if (!belongsToSource) return true;
  return ["", kind].includes(param("kind")) && ["", source].includes(param("source"));
}

/** Return the keys of the low and the high end of a metric's 95% interval. Only evaluation rewards have one. */
function intervalKeys(key) {
  if (!/^eval\/[^/]+\/reward$/.test(key)) return [];
  return ["low", "high"].map((end) => key.replace(/reward$/, `interval/${end}`));
}

/** Return a pane that shows only this key. */
export function paneOfKey(key) {
  return { title: key, keys: [key] };
}

/** Fetch the data of the sections that are unfolded, and describe all sections that have a pane. */
export async function chartSections(runs, sections) {
  const keys = sections.filter(isUnfolded).flatMap(({ panes }) => panes.flatMap((pane) => pane.keys));
  const allKeys = [...keys, ...keys.flatMap(intervalKeys)];
  const seriesByRun = await Promise.all(runs.map((run) => fetchSeries(run, allKeys)));
  return sections.filter(({ panes }) => panes.length).map((section) => drawSection(section, runs, seriesByRun));
}

function isUnfolded(section) {
  return !paramValues("folded").includes(section.title);
}

/** Return an object with the series of each of these keys that the run has. */
async function fetchSeries(run, wantedKeys) {
  const keys = [...new Set(wantedKeys)].filter((key) => key in run.keys);
  const requests = [];
  for (let start = 0; start < keys.length; start += KEYS_PER_REQUEST) {
    const batch = keys.slice(start, start + KEYS_PER_REQUEST);
    requests.push(fetchJson("series", { run: run.name, key: batch, ...currentFilter() }));
  }
  return Object.assign({}, ...(await Promise.all(requests)));
}

function drawSection(section, runs, seriesByRun) {
  const unfolded = isUnfolded(section);
  const onclick = () => updateParams(toggledValue("folded", section.title));
  const button = h("button.fold", { onclick, "aria-expanded": String(unfolded) }, section.title);
  const panes = unfolded && section.panes.map((pane) => drawPane(pane, runs, seriesByRun));
  return h(
    "section",
    { key: section.title },
    h("h2", button, h("span.muted", section.panes.length)),
    unfolded && h("div.panes", panes),
  );
}

function drawPane({ title, keys }, runs, seriesByRun) {
  const lines = [];
  runs.forEach((run, runIndex) => {
    keys.forEach((key, keyIndex) => {
      if (!seriesByRun[runIndex][key]) return;
      const label = [runs.length > 1 && run.title, keys.length > 1 && key].filter(Boolean).join(" ");
      const color = seriesColor(keyIndex * runs.length + runIndex);
      lines.push({ ...lineData(key, seriesByRun[runIndex]), label, color });
    });
  });
  const spec = {
    lines,
    gauge: runs.some((run) => run.keys[keys[0]]?.gauge),
    smoothing: Number(param("smoothing")),
    onZoom: (first, last) => updateParams({ step_min: first, step_max: last }),
  };

  // The latest values stand in the legend. A pane that needs no legend has its value in the caption.
  const hasLegend = Boolean(lines[0].label);
  const latestValue = (line) => h("b", formatNumber(line.last));
  const legend = lines.map((line) => h("span", swatch(line.color), line.label, " ", latestValue(line)));
  return h(
    "figure.pane",
    { key: title, "data-keys": keys.join(" ") },
    h("figcaption", { title: keys.join(", ") }, h("span", title), !hasLegend && latestValue(lines[0])),
    h("line-chart", { spec }),
    hasLegend && h("div.legend", legend),
  );
}

/** Return the points of one metric, with its 95% interval as a band if it has one. */
function lineData(key, seriesByKey) {
  // Held-out scores have too few points to be smoothed.
  const line = { ...seriesByKey[key], sparse: /^(eval|val)\//.test(key) };
  const [low, high] = intervalKeys(key).map((intervalKey) => seriesByKey[intervalKey]);
  if (low && high) {
    const alignedWithLine = (series) => line.x.map((x) => series.y[series.x.indexOf(x)] ?? null);
    line.low = alignedWithLine(low);
    line.high = alignedWithLine(high);
  }
  return line;
}

export function smoothingSlider() {
  const oninput = ({ target }) => updateParams({ smoothing: Number(target.value) || null });
  const value = param("smoothing") || "0";
  return h("label.field", "Smoothing", h("input", { type: "range", min: 0, max: 0.98, step: 0.02, value, oninput }));
}
