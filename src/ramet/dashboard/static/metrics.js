// A pane for every key, in sections by the key's first part. Keys that would be alone in theirs come first.

import { h } from "./dom.js";
import { filterBar, typed } from "./filter.js";
import { chartSections, keysOf, smoothingControl } from "./panes.js";
import { adjust, all, param } from "./place.js";

export async function metricsView(runs) {
  let pattern = null;
  try {
    pattern = new RegExp(param("keys"), "i");
  } catch {} // the reader is told below
  const keys = keysOf(runs).filter((key) => pattern?.test(key));
  const family = (key) => key.split("/")[0];
  const sectionOf = (key) => (keys.some((other) => other !== key && family(other) === family(key)) ? family(key) : "");
  const sections = [...new Set(keys.map(sectionOf))].sort().map((name) => ({
    title: name || "general",
    panes: keys.filter((key) => sectionOf(key) === name).map((key) => ({ title: key, keys: [key] })),
  }));
  const titles = sections.map(({ title }) => title);
  const search = typed("keys", { type: "search", placeholder: "Keys, as a regular expression", "aria-label": "keys" });
  const folded = all("folded").length > 0;
  const foldAll = h(
    "button",
    { key: "fold", onclick: () => adjust({ folded: folded ? [] : titles }) },
    folded ? "Unfold all" : "Fold all",
  );
  return [
    filterBar(wordsIn(runs), search, smoothingControl(), foldAll),
    !keys.length && h("p.empty", pattern ? "No metric matches." : "That is not a regular expression."),
    await chartSections(runs, sections),
  ];
}

function wordsIn(runs) {
  const named = runs.flatMap((run) => Object.keys(run.keys)).map((key) => key.match(/^(train|eval)\/([^/]+)\//) ?? []);
  return { kind: named.map((match) => match[1]), source: named.map((match) => match[2]).filter(Boolean) };
}
