// The "Metrics" view, which has a chart for every metric key.

import { h } from "./dom.js";
import { filterBar, paramInput } from "./filter.js";
import { chartSections, metricKeys, paneOfKey, smoothingSlider } from "./panes.js";
import { param, paramValues, updateParams } from "./url.js";

export async function metricsView(runs) {
  const pattern = parsePattern(param("keys"));
  const keys = metricKeys(runs).filter((key) => pattern?.test(key));
  const sections = groupIntoSections(keys);
  const search = paramInput("keys", {
    type: "search",
    placeholder: "Keys, as a regular expression",
    "aria-label": "keys",
  });
  const page = [
    filterBar(categoriesInKeys(runs), search, smoothingSlider(), foldAllButton(sections)),
    !keys.length && h("p.empty", pattern ? "No metric matches." : "That is not a regular expression."),
    await chartSections(runs, sections),
  ];
  return { page };
}

/** Return the reader's text as a regular expression, or null if it is not one. */
function parsePattern(text) {
  try {
    return new RegExp(text, "i");
  } catch {
    return null;
  }
}

/** Group keys by their first part. Keys that would be alone in their section go into "general", which comes first. */
function groupIntoSections(keys) {
  const prefixOf = (key) => key.split("/")[0];
  function sectionOf(key) {
    const hasRelatives = keys.some((other) => other !== key && prefixOf(other) === prefixOf(key));
    return hasRelatives ? prefixOf(key) : "";
  }
  const names = [...new Set(keys.map(sectionOf))].sort();
  return names.map((name) => ({
    title: name || "general",
    panes: keys.filter((key) => sectionOf(key) === name).map(paneOfKey),
  }));
}

function foldAllButton(sections) {
  const anyFolded = paramValues("folded").length > 0;
  const onclick = () => updateParams({ folded: anyFolded ? [] : sections.map(({ title }) => title) });
  return h("button", { key: "fold", onclick }, anyFolded ? "Unfold all" : "Fold all");
}

/** Return the kinds and sources for the filter's menus, from keys such as `train/<source>/reward`. */
function categoriesInKeys(runs) {
  const keys = runs.flatMap((run) => Object.keys(run.keys));
  const matches = keys.map((key) => key.match(/^(train|eval)\/([^/]+)\//)).filter(Boolean);
  return { kind: matches.map((match) => match[1]), source: matches.map((match) => match[2]) };
}
