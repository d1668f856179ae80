// The "Episodes" view: a table of the episodes that pass the filter, with some running ones on top.

import { fetchJson } from "./api.js";
import { h } from "./dom.js";
import { filterBar } from "./filter.js";
import {
  badge,
  formatBounds,
  formatCount,
  formatDuration,
  formatNumber,
  formatScore,
  formatSigned,
  signClass,
  tableCard,
} from "./format.js";
import { currentFilter, link, navigate, param, updateParams } from "./url.js";

/** How many running episodes the first page shows, unless the filter asks for the running ones. */
const MAX_RUNNING_ROWS = 5;
const COLUMNS = ["step", "source", "outcome", "reward", "advantage", "tokens", "seconds", "prompt", "reply"];
const SORTABLE_COLUMNS = ["step", "reward", "advantage", "tokens", "seconds"];

/** If several runs are selected, this view shows the first. */
export async function episodesView(runs) {
  const [run] = runs;
  const pageIndex = Number(param("page")) || 0;
  const table = await fetchJson("episodes", {
    run: run.name,
    page: pageIndex,
    upto: param("upto"),
    ...currentFilter(),
  });

  let running = pageIndex === 0 ? table.running : [];
  if (param("outcome") !== "running") running = running.slice(0, MAX_RUNNING_ROWS);
  const rows = [...running, ...table.rows].map(episodeRow);
  const whyEmpty = table.recorded ? "No episode passes the filter." : "This run has recorded no episodes.";
  return {
    page: [
      filterBar(table.categories),
      countsLine(table, run, runs.length > 1),
      rows.length ? tableCard("episodes", COLUMNS.map(columnHeading), rows) : h("p.empty", whyEmpty),
      pager(pageIndex, table),
    ],
    shortcuts: { j: () => moveFocus(1), k: () => moveFocus(-1) },
    indexed: table.indexed,
  };
}

function countsLine(table, run, showsRunName) {
  const meanReward = formatBounds(table.mean_reward, table.mean_reward_upper_bound, formatNumber);
  const runningCount = run.live.in_flight ?? table.running.length;
  const runningLink = h("a", { href: link("episodes", { outcome: "running" }) }, `${runningCount} running`);
  return h(
    "p.counts",
    showsRunName && `${run.title}: `,
    h("b", formatCount(table.count, "episode"), param("outcome") === "running" && " recorded"),
    table.count < table.recorded && ` of ${formatNumber(table.recorded)}`,
    table.mean_reward != null && `, mean reward ${meanReward}`,
    table.running.length > 0 && [" · ", runningLink],
  );
}

function columnHeading(name) {
  const sort = param("sort") || "-step";
  let order;
  if (sort === name) order = "ascending";
  if (sort === `-${name}`) order = "descending";
  const onclick = () => updateParams({ sort: order === "descending" ? name : `-${name}` });
  const label = SORTABLE_COLUMNS.includes(name) ? h("button", { onclick }, name) : name;
  return h("th", { "aria-sort": order, class: name }, label);
}

function episodeRow({
  id,
  step,
  kind,
  source,
  outcome,
  cause,
  reward,
  advantage,
  tokens,
  seconds,
  cut_off,
  prompt,
  reply,
}) {
  function onclick({ target }) {
    const isSelectingText = String(getSelection()) !== "";
    if (!target.closest("a") && !isSelectingText) navigate("episode", { id });
  }
  return h(
    "tr",
    { key: `${outcome === "running"} ${id}`, onclick }, // For a moment, an episode may be both running and recorded.
    h("td", h("a", { href: link("episode", { id }), title: id }, step == null ? "now" : formatNumber(step))),
    h("td.source", source, kind === "eval" && [" ", badge("eval")]),
    h("td.outcome", badge(outcome, cause ?? outcome)),
    h("td", formatScore(reward)),
    h("td.advantage", { class: signClass(advantage) }, formatSigned(advantage)),
    h("td.tokens", formatNumber(tokens), cut_off && [" ", badge("cut", "cut off")]),
    h("td.seconds.muted", formatDuration(seconds)),
    h("td.text.prompt.muted", prompt),
    h("td.text", reply),
  );
}

/** Move the keyboard focus down or up by this many rows. */
function moveFocus(rows) {
  const links = [...document.querySelectorAll("table.episodes tbody a")];
  links[Math.max(0, links.indexOf(document.activeElement) + rows)]?.focus();
}

function pager(pageIndex, { count, page_size, recorded }) {
  const pageCount = Math.ceil(count / page_size);
  if (pageCount <= 1 && pageIndex <= 0) return null;

  function button(target, label) {
    // Past the first page, `upto` freezes the table, so that new episodes do not shift its rows.
    const changes = target === 0 ? { page: null, upto: null } : { page: target, upto: param("upto") || recorded };
    const exists = target >= 0 && target < pageCount;
    return h("a.button", { key: label, href: exists && link("episodes", changes) }, label);
  }
  const position = h("span.muted", `Page ${formatNumber(pageIndex + 1)} of ${formatNumber(pageCount)}`);
  return h("nav.pager", button(pageIndex - 1, "Previous"), position, button(pageIndex + 1, "Next"));
}
