// The list of runs, which is the home page, and the "Config" view.
// Runs that are ticked in the list are overlaid in charts below it, with the keys in which their configs differ.

import { fetchJson } from "./api.js";
import { h } from "./dom.js";
import {
  SERIES_COLORS,
  badge,
  flatten,
  formatAge,
  formatBounds,
  formatNumber,
  progressBar,
  seriesColor,
  swatch,
  tableCard,
  upperBoundKey,
} from "./format.js";
import { chartSections, metricKeys, paneOfKey, smoothingSlider } from "./panes.js";
import { freshLink, link, paramValues, toggledValue, updateParams } from "./url.js";

const COLUMNS = ["", "Run", "Status", "Kind", "Step", "Reward", "Held out", "Loss", "Model", "Updated"];
const HELD_OUT_KEY = /^(eval\/[^/]+\/reward|val\/loss)$/;
const OVERLAID_KEY = /^(reward\/mean|eval\/[^/]+\/reward|val\/loss|(loss|entropy)\/mean|optim\/grad_norm|time\/step)$/;

export async function runsView(tickedRuns) {
  const { folder, runs } = await fetchJson("runs");
  if (!runs.length)
    return { page: h("p.empty", `There is no run in ${folder} yet. One that starts will appear here.`) };
  const headings = COLUMNS.map((name) => h("th", name));
  const page = [
    h("h1", `Runs in ${folder}`),
    tableCard("runs", headings, runs.map(runRow)),
    tickedRuns.length ? await overlay(tickedRuns) : h("p.muted", "Tick runs to overlay them."),
  ];
  return { page };
}

export function configView(runs) {
  return { page: configTable(runs) };
}

function runRow(run) {
  const ticked = paramValues("run");
  const overlayIndex = ticked.indexOf(run.name);
  const isTicked = overlayIndex >= 0;
  const checkbox = h("input", {
    type: "checkbox",
    checked: isTicked,
    disabled: !isTicked && ticked.length >= SERIES_COLORS,
    onchange: () => updateParams(toggledValue("run", run.name)),
    "aria-label": `Overlay ${run.title}`,
  });
  const name = h("a", { href: freshLink("overview", { run: run.name }) }, run.title);
  const heldOutKey = Object.keys(run.latest).find((key) => HELD_OUT_KEY.test(key));
  const latestScore = (key) => formatBounds(run.latest[key], key && run.latest[upperBoundKey(key)]);
  const shortModelName = run.model?.split("/").slice(-2).join("/");
  return h(
    "tr",
    { key: run.name },
    h("td", checkbox),
    h("td", isTicked && swatch(seriesColor(overlayIndex)), name),
    h("td", badge(run.status)),
    h("td", run.kind),
    h("td", run.kind !== "eval" && stepProgress(run)),
    h("td", latestScore("reward/mean")),
    h("td", { title: heldOutKey }, latestScore(heldOutKey)),
    h("td", formatNumber(run.latest["loss/mean"])),
    h("td.muted", { title: run.model }, shortModelName),
    h("td.muted", formatAge(run.updated)),
  );
}

function stepProgress(run) {
  const step = run.latest.step ?? 0;
  if (!run.total) return formatNumber(step);
  return [formatNumber(step), ` / ${formatNumber(run.total)}`, progressBar(step / run.total)];
}

async function overlay(runs) {
  const keys = metricKeys(runs).filter((key) => OVERLAID_KEY.test(key));
  const rewardKeys = keys.filter((key) => key.includes("reward"));
  const otherKeys = keys.filter((key) => !key.includes("reward"));
  const panes = [...rewardKeys, ...otherKeys].map(paneOfKey);
  return [
    h("div.filter", smoothingSlider(), h("a", { href: link("metrics") }, "All metrics of these runs")),
    await chartSections(runs, [{ title: "Overlay", panes }]),
    runs.length > 1 && configTable(runs),
  ];
}

/** Describe the whole config of one run, or the keys in which the configs of several runs differ. */
function configTable(runs) {
  const isComparison = runs.length > 1;
  const configs = runs.map((run) => new Map(flatten(run.config)));
  let keys = [...new Set(configs.flatMap((config) => [...config.keys()]))];
  if (isComparison) {
    const valuesOf = (key) => new Set(configs.map((config) => config.get(key) ?? "null"));
    keys = keys.filter((key) => key !== "run.name" && valuesOf(key).size > 1);
  }

  const runHeadings = runs.map((run, index) => h("th", isComparison && swatch(seriesColor(index)), run.title));
  const rows = keys.map((key) => {
    const cells = configs.map((config) => h("td", config.get(key) ?? "–"));
    return h("tr", { key }, h("td", key), cells);
  });
  return h(
    "section",
    { key: "config" },
    h("h2", isComparison ? "Config differences" : "Config"),
    keys.length ? tableCard("config", [h("th", "Key"), runHeadings], rows) : h("p.muted", "None."),
  );
}
