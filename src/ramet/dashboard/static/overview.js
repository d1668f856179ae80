// The "Overview" view, which shows whether a run is learning and, if not, why. From the top, it has the server's
// findings, tiles with the latest numbers, the main charts, and a histogram of rewards.

import { fetchJson } from "./api.js";
import { h } from "./dom.js";
import { filterBar } from "./filter.js";
import {
  formatBounds,
  formatCount,
  formatDuration,
  formatNumber,
  formatScore,
  progressBar,
  tableCard,
  upperBoundKey,
} from "./format.js";
import { chartSections, metricKeys, paneOfKey, smoothingSlider } from "./panes.js";
import { clearedFilter, currentFilter, link, param } from "./url.js";

// The panes of each section. A pane draws all keys that match its pattern, and is left out if fewer than `minKeys` do.
// An entry without a title stands for one pane per key.
const SECTIONS = {
  Train: [
    { title: "Reward, all sources", pattern: /^reward\/(mean|upper_bound)$/ },
    { title: "Reward by source", pattern: /^train\/[^/]+\/reward$/, minKeys: 2 },
    { title: "Reward by seat", pattern: /^train\/[^/]+\/seats\// },
    { title: "Parts of the reward", pattern: /^train\/[^/]+\/parts\// },
    { title: "Loss", pattern: /^loss\/mean$/ },
    { title: "Share of groups with no signal", pattern: /^groups\/no_signal$/ },
    { title: "Unfinished episodes", pattern: /^episodes\/(errors|timeouts|misses)$/ },
    { title: "Rows cut or dropped", pattern: /^data\/(cut|dropped)$/ },
  ],
  Eval: [{ pattern: /^eval\/[^/]+\/(reward|pass@1)$|^val\/loss$/ }],
  Stability: [
    { title: "Entropy", pattern: /^entropy\/mean$/ },
    { title: "Mismatch KL", pattern: /^mismatch_kl\/mean$/ },
    { title: "Gradient norm", pattern: /^optim\/grad_norm$/ },
    { title: "Learning rate", pattern: /^optim\/lr$/ },
    { title: "Staleness", pattern: /^staleness\// },
    { title: "Expert imbalance", pattern: /max_vio/ },
  ],
  Inference: [
    { title: "Sampled tokens per episode", pattern: /^episodes\/tokens$/ },
    { title: "Share of episodes cut off", pattern: /^episodes\/cut_off$/ },
    { title: "Episodes in flight", pattern: /^inference\/(inflight|queued)$/ },
    { title: "KV cache usage", pattern: /^inference\/kv_usage$/ },
  ],
  Performance: [
    { title: "Seconds per step", pattern: /^time\/(step|wait|train)$/ },
    { title: "Tokens per step", pattern: /^tokens\/(flat|computed)$/ },
    { title: "Model FLOP utilisation", pattern: /^perf\/mfu$/ },
    { title: "Memory of the launcher, GB", pattern: /^system\/launcher_memory_gb$/ },
  ],
};

/** The columns of an evaluation's table of usage. Each is a function of one source's summary. */
const USAGE_COLUMNS = {
  Tasks: (summary) => formatNumber(summary.tasks),
  Episodes: (summary) => formatNumber(summary.episodes),
  Errors: (summary) => formatNumber(summary.errors),
  Timeouts: (summary) => formatNumber(summary.timeouts),
  Misses: (summary) => formatNumber(summary.misses),
  "Cut off": (summary) => formatNumber(summary.cut_off),
  "Prompt tokens": (summary) => formatNumber(summary.usage.prompt_tokens),
  "Sampled tokens": (summary) => formatNumber(summary.usage.completion_tokens),
  "Mean time": (summary) => formatDuration(summary.seconds.mean),
  Longest: (summary) => formatDuration(summary.seconds.max),
};
const TALLEST_BAR_PIXELS = 110;

export async function overviewView(runs) {
  const [run] = runs;
  const isComparison = runs.length > 1;
  const isSingleEval = !isComparison && run.kind === "eval";
  const isSingleTraining = !isComparison && run.kind !== "eval";

  // Each score of a single evaluation would be a chart of one point, so it gets a tile instead.
  const keys = metricKeys(runs).filter((key) => !(isSingleEval && key.startsWith("eval/")));
  const sections = Object.entries(SECTIONS).map(([title, entries]) => ({
    title,
    panes: entries.flatMap((entry) => panesOf(entry, keys)),
  }));
  const [charts, episodes] = await Promise.all([
    chartSections(runs, sections),
    fetchJson("episodes", { run: run.name, ...currentFilter() }),
  ]);

  const findings = runs.flatMap((run) => run.findings.map((finding) => drawFinding(finding, run, isComparison)));
  const page = [
    h("div.findings", findings),
    isSingleEval && h("div.tiles", evalTiles(run)),
    isSingleTraining && h("div.tiles", trainingTiles(run)),
    filterBar(episodes.categories, run.kind !== "eval" && smoothingSlider()),
    isSingleEval && [rewardHistogram(episodes), usageTable(run)],
    charts,
    isSingleTraining && episodes.recorded > 0 && rewardHistogram(episodes),
  ];
  return { page, indexed: episodes.indexed };
}

/** Return the panes that an entry of SECTIONS gives for these keys. */
function panesOf({ title, pattern, minKeys = 1 }, allKeys) {
  const keys = allKeys.filter((key) => pattern.test(key));
  if (!title) return keys.reverse().map(paneOfKey); // In reverse order, a reward comes before its pass@1.
  const neededKeys = param("source") ? 1 : minKeys;
  return keys.length >= neededKeys ? [{ title, keys }] : [];
}

function drawFinding({ level, title, text, episodes }, run, showsRunName) {
  const href = episodes && link("episodes", { ...clearedFilter(), ...episodes, run: run.name });
  const body = h("span", showsRunName && `${run.title}: `, text, " ", href && h("a", { href }, "See the episodes"));
  return h("div.finding", { key: title, class: level }, h("b", title), body);
}

function tile(label, value, ...notes) {
  return h("div.tile", { key: label }, h("span.muted", label), h("b", value), notes);
}

function note(...text) {
  return h("small.muted", text);
}

function intervalNote(low, high) {
  return low != null && note(`95% interval ${formatScore(low)} to ${formatScore(high)}`);
}

function progressTile(run, label, done) {
  const { activity, in_flight: inFlight } = run.live;
  const hasTotal = run.total > 0;
  return tile(
    label,
    [formatNumber(done), hasTotal && h("span.muted", ` / ${formatNumber(run.total)}`)],
    hasTotal && progressBar(done / run.total),
    activity && note(activity, inFlight > 0 && `, ${inFlight} in flight`),
  );
}

function trainingTiles(run) {
  const has = (key) => key in run.keys;
  const last = (key) => run.keys[key]?.last;
  const stepNote = (key) => has(key) && note(`at step ${formatNumber(run.keys[key].at)}`);
  // A bound or an interval is not logged at every step, and an older one must not stand beside the latest score.
  const lastAtStepOf = (scoreKey, key) => (run.keys[key]?.at === run.keys[scoreKey].at ? last(key) : undefined);
  const lastScore = (key) => formatBounds(last(key), lastAtStepOf(key, upperBoundKey(key)));

  function heldOutTile(key) {
    const source = key.split("/")[1];
    const low = lastAtStepOf(key, `eval/${source}/interval/low`);
    const high = lastAtStepOf(key, `eval/${source}/interval/high`);
    return tile(`Held out: ${source}`, lastScore(key), intervalNote(low, high));
  }

  const heldOutKeys = Object.keys(run.keys).filter((key) => /^eval\/[^/]+\/reward$/.test(key));
  const saving = last("tokens/flat") / last("tokens/computed");
  const savingNote = Number.isFinite(saving) && note(`${formatNumber(saving, 2)}× fewer tokens computed`);
  return [
    progressTile(run, "Step", run.keys["time/step"]?.at ?? 0),
    has("reward/mean") && tile("Reward", lastScore("reward/mean"), stepNote("reward/mean")),
    run.kind === "sft" && tile("Loss", formatNumber(last("loss/mean")), stepNote("loss/mean")),
    has("val/loss") && tile("Validation loss", formatNumber(last("val/loss"))),
    heldOutKeys.map(heldOutTile),
    has("time/step") && tile("Step time", formatDuration(last("time/step")), savingNote),
  ];
}

/** Return pairs of a source and its summary, for the sources of an evaluation that pass the filter. */
function visibleSummaries(run) {
  return Object.entries(run.scores).filter(([source]) => ["", source].includes(param("source")));
}

function evalTiles(run) {
  const done = Object.values(run.scores).reduce((sum, summary) => sum + summary.episodes, 0);
  const scoreTiles = visibleSummaries(run).map(([source, summary]) => {
    const score = (key) => formatBounds(summary[key], summary.bounds[key]?.[1]);
    const passKeys = Object.keys(summary).filter((key) => key.startsWith("pass@"));
    const passRates = passKeys.map((key) => `${key} ${score(key)}`).join(" · ");
    return tile(source, score("reward"), intervalNote(...(summary.interval ?? [])), note(passRates));
  });
  return [progressTile(run, "Episodes", done), scoreTiles];
}

function usageTable(run) {
  const headings = ["Source", ...Object.keys(USAGE_COLUMNS)].map((name) => h("th", name));
  const rows = visibleSummaries(run).map(([source, summary]) => {
    const cells = Object.values(USAGE_COLUMNS).map((format) => h("td", format(summary)));
    return h("tr", h("td", source), cells);
  });
  return h("section", { key: "usage" }, h("h2", "Usage and timing"), tableCard("usage", headings, rows));
}

/** Describe the rewards of the episodes that pass the filter. Each bar links to its episodes. */
function rewardHistogram({ histogram, count, mean_reward, mean_reward_upper_bound }) {
  const largestCount = Math.max(...histogram.map((bar) => bar.count));
  const bars = histogram.map((bar) => histogramBar(bar, largestCount));
  const content = bars.length ? bars : h("p.muted", "No episode under this filter has a reward.");

  const mean = formatBounds(mean_reward, mean_reward_upper_bound, formatNumber);
  const rewardedCount = histogram.reduce((sum, bar) => sum + bar.count, 0);
  let caption = `${formatCount(count, "episode")}, mean ${mean}`;
  if (rewardedCount < count) caption += `; ${formatNumber(rewardedCount)} with a reward`;
  return h(
    "section",
    { key: "histogram" },
    h("h2", "Spread of rewards", h("span.muted", caption)),
    h("div.card.scrolls.histogram", content),
  );
}

function histogramBar({ low, high, count }, largestCount) {
  const href = link("episodes", { reward_min: low, reward_max: high });
  const title = `${formatCount(count, "episode")} at ${formatBounds(low, high, formatNumber)}`;
  return h(
    "a.bar",
    { href, title },
    h("small", formatNumber(count)),
    h("i", { style: `height: ${(TALLEST_BAR_PIXELS * count) / largestCount}px` }),
    h("small.muted", formatNumber(Number(low.toPrecision(2)))),
  );
}
