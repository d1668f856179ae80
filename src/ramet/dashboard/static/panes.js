// Sections of charts. A section is {title, panes}, and a pane is {title, keys}, drawn for every run that has them.

import "./chart.js";
import { h } from "./dom.js";
import { color, number, swatch } from "./format.js";
import { adjust, all, ask, filter, param, toggled } from "./place.js";

const KEYS_PER_REQUEST = 100;

export const keysOf = (runs) => [...new Set(runs.flatMap((run) => Object.keys(run.keys)))].filter(isInFilter).sort();

function isInFilter(key) {
  const [kind, source, name] = key.split("/");
  if (!name || !["train", "eval"].includes(kind)) return true;
  return ["", kind].includes(param("kind")) && ["", source].includes(param("source"));
}

const edges = (key) => (/^eval\/[^/]+\/reward$/.test(key) ? ["low", "high"].map((end) => edge(key, end)) : []);
const edge = (key, end) => key.replace(/reward$/, `interval/${end}`);

export async function chartSections(runs, sections) {
  const isOpen = ({ title }) => !all("folded").includes(title);
  const keys = sections.filter(isOpen).flatMap(({ panes }) => panes.flatMap((pane) => pane.keys));
  const series = await Promise.all(runs.map((run) => seriesOf(run, [...keys, ...keys.flatMap(edges)])));
  return sections
    .filter(({ panes }) => panes.length)
    .map((section) => {
      const fold = () => adjust(toggled("folded", section.title));
      const button = h("button.fold", { onclick: fold, "aria-expanded": `${isOpen(section)}` }, section.title);
      const panes =
        isOpen(section) &&
        h(
          "div.panes",
          section.panes.map((pane) => drawn(pane, runs, series)),
        );
      return h("section", { key: section.title }, h("h2", button, h("span.muted", section.panes.length)), panes);
    });
}

async function seriesOf(run, wanted) {
  const keys = [...new Set(wanted)].filter((key) => key in run.keys);
  const requests = [];
  while (keys.length)
    requests.push(ask("series", { run: run.name, key: keys.splice(0, KEYS_PER_REQUEST), ...filter() }));
  return Object.assign({}, ...(await Promise.all(requests)));
}

function drawn({ title, keys, hint }, runs, series) {
  const lines = runs.flatMap((run, r) =>
    keys.flatMap((key, k) => {
      if (!series[r][key]) return [];
      const own = { ...series[r][key], sparse: /^(eval|val)\//.test(key) }; // too few points to smooth
      const [low, high] = edges(key).map((name) => series[r][name]);
      const at = (side) => own.x.map((x) => side.y[side.x.indexOf(x)] ?? null);
      const label = [runs.length > 1 && run.title, keys.length > 1 && key].filter(Boolean).join(" ");
      return { ...own, ...(low && high && { low: at(low), high: at(high) }), label, color: color(k * runs.length + r) };
    }),
  );
  const spec = {
    lines,
    gauge: runs.some((run) => run.keys[keys[0]]?.gauge),
    smoothing: Number(param("smoothing")),
    zoom: (step_min, step_max) => adjust({ step_min, step_max }),
  };
  const last = (line) => h("b", number(line.last));
  const legend = lines.map((line) => h("span", swatch(line.color), line.label, " ", last(line)));
  return h(
    "figure.pane",
    { key: title, "data-keys": keys.join(" ") },
    h("figcaption", { title: hint ?? keys.join(", ") }, h("span", title), !lines[0].label && last(lines[0])),
    h("line-chart", { spec }),
    lines[0].label && h("div.legend", legend),
  );
}

export function smoothingControl() {
  const oninput = ({ target }) => adjust({ smoothing: Number(target.value) || null });
  const value = param("smoothing") || "0";
  return h("label.field", "Smoothing", h("input", { type: "range", min: 0, max: 0.98, step: 0.02, value, oninput }));
}
