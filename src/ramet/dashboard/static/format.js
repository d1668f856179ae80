// Formats numbers and times, and builds the small elements that several views share.

import { h } from "./dom.js";

/** page.css defines this many colours for the lines of a chart. */
export const SERIES_COLORS = 8;

/** Format a number to about `digits` significant digits. Anything else, such as null, becomes a dash. */
export function formatNumber(value, digits = 3) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1e7 || (size > 0 && size < 1e-3)) return value.toExponential(1).replace(".0e", "e").replace("e+", "e");
  if (size >= 10 ** digits || Number.isInteger(value)) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

/** Format a reward with three decimals, so that the rewards in a column line up. */
export function formatScore(value) {
  return typeof value === "number" && Math.abs(value) < 100 ? value.toFixed(3) : formatNumber(value);
}

/** Format a score as "0.200", or as "0.200 to 1.000" if failed episodes leave it known only within bounds. */
export function formatBounds(low, high, format = formatScore) {
  return high > low ? `${format(low)} to ${format(high)}` : format(low);
}

/** Return the key of the metric that holds a score's upper bound. It is logged only at steps that had errors. */
export function upperBoundKey(key) {
  if (key === "reward/mean") return "reward/upper_bound";
  return key.replace(/[^/]+$/, "bounds/$&/high");
}

export function formatSigned(value) {
  return (value > 0 ? "+" : "") + formatNumber(value);
}

/** Return the CSS class that colours a number by its sign. */
export function signClass(value) {
  if (value > 0) return "positive";
  return value < 0 ? "negative" : "";
}

/** Format a count with its noun, as in "1 episode" or "3 episodes". */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatDuration(seconds) {
  if (seconds < 100) return `${formatNumber(Number(seconds.toFixed(2)), 2)} s`;
  if (seconds < 100 * 60) return `${formatNumber(seconds / 60, 2)} min`;
  if (seconds < 48 * 3600) return `${formatNumber(seconds / 3600, 2)} h`;
  return `${formatNumber(seconds / 86400, 2)} d`;
}

/** Say how long ago a Unix time was. */
export function formatAge(time) {
  const seconds = Date.now() / 1000 - time;
  if (seconds < 100) return "just now";
  return `${formatDuration(seconds).replace(/\.\d+/, "")} ago`;
}

/**
 * Flatten nested JSON to pairs of a dotted key and a text.
 *
 * As in a command-line flag, the items of a list go by their `name`. A list whose items have no names stays one value.
 */
export function flatten(value, key = "") {
  const isList = Array.isArray(value);
  const isTable = isList ? value.every((item) => item?.name) : value && typeof value === "object";
  if (!isTable || !Object.keys(value).length) return [[key, typeof value === "string" ? value : JSON.stringify(value)]];
  return Object.entries(value).flatMap(([name, item]) => {
    const path = [key, isList ? item.name : name].filter(Boolean);
    return flatten(item, path.join("."));
  });
}

/** A coloured label. page.css chooses the colour by `word`, which is a status or an outcome. */
export function badge(word, label = word) {
  return h("span.badge", { "data-word": word }, label);
}

/** Return the CSS colour of the line with this index. */
export function seriesColor(index) {
  return `var(--series-${index % SERIES_COLORS})`;
}

/** A small square in a line's colour, for a legend. */
export function swatch(color) {
  return h("i.swatch", { style: `background: ${color}` });
}

export function progressBar(share) {
  return h("span.meter", h("i", { style: `width: ${100 * Math.min(1, share || 0)}%` }));
}

/** A table in a card that scrolls sideways. `headings` are `th` elements, and `rows` are `tr` elements. */
export function tableCard(className, headings, rows) {
  const table = h("table", { class: className }, h("thead", h("tr", headings)), h("tbody", rows));
  return h("div.card.scrolls", table);
}
