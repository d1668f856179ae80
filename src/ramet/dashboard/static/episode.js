// The view of one episode: its transcript beside its reward and other facts, or else its whole group side by side.

import { fetchJson } from "./api.js";
import { seatsOf } from "./branches.js";
import { h } from "./dom.js";
import { filterBar } from "./filter.js";
import { badge, flatten, formatDuration, formatNumber, formatScore, formatSigned, signClass } from "./format.js";
import { conversation, transcript } from "./transcript.js";
import { currentFilter, freshLink, link, navigate, param, updateParams } from "./url.js";

export async function episodeView([run]) {
  const id = param("id");
  const answer = await fetchJson("episode", { run: run.name, id, ...currentFilter() });
  const { episode, group, indexed } = answer;
  const shortcuts = shortcutsFor(answer);
  if (!episode) return { page: h("p.empty", whyMissing(id, run, indexed)), shortcuts, indexed };

  const permalink = h("a", { href: freshLink("episode", { run: run.name, id }), title: "The permanent link" }, id);
  const body = param("group")
    ? groupSideBySide(group, id)
    : h("div.episode", { key: id }, h("div", transcript(episode)), sidebar(episode, group));
  const page = [
    filterBar(answer.categories),
    h("div.heading", h("h1", permalink), badge(episode.outcome), toolbar(answer)),
    param("tokens") && h("p.scale.muted", "likely", h("i"), "unlikely (log p ≤ −6)"),
    body,
  ];
  return { page, shortcuts, indexed };
}

function toggleParam(name) {
  updateParams({ [name]: param(name) ? null : 1 });
}

function openEpisode(id) {
  if (id) navigate("episode", { id });
}

function shortcutsFor({ previous, next }) {
  return {
    Escape: () => navigate("episodes"),
    g: () => toggleParam("group"),
    r: () => toggleParam("hide_reasoning"),
    t: () => toggleParam("tokens"),
    j: () => openEpisode(next),
    ArrowRight: () => openEpisode(next),
    k: () => openEpisode(previous),
    ArrowLeft: () => openEpisode(previous),
  };
}

function whyMissing(id, run, indexed) {
  if (indexed < 1) return `Looking for ${id}…`;
  if (run.status === "running") return `${id} is not recorded yet. An episode is written once its step is done.`;
  return `This run has no episode ${id}. A resume may have rewound it.`;
}

function toolbar({ previous, next, position, count }) {
  function toggleButton(name, label, key, isPressed) {
    const props = { key, onclick: () => toggleParam(name), "aria-pressed": String(isPressed) };
    return h("button", props, label, h("kbd", key));
  }
  function neighbourButton(id, label, key) {
    return h("a.button", { key, href: id && link("episode", { id }) }, label, h("kbd", key));
  }
  return h(
    "nav.toolbar",
    toggleButton("group", "Group", "g", Boolean(param("group"))),
    toggleButton("hide_reasoning", "Reasoning", "r", !param("hide_reasoning")),
    toggleButton("tokens", "Log-probabilities", "t", Boolean(param("tokens"))),
    h(
      "span.field",
      neighbourButton(previous, "Previous", "k"),
      position && h("span.muted", `${formatNumber(position)} of ${formatNumber(count)}`),
      neighbourButton(next, "Next", "j"),
    ),
  );
}

function advantageText(advantage) {
  return h("b", { class: signClass(advantage) }, formatSigned(advantage));
}

/** Describe the facts of an episode, and a link to each episode of its group. */
function sidebar(episode, group) {
  const numbersIn = (table) => Object.entries(table ?? {}).map(([name, value]) => [name, formatNumber(value)]);
  const hasInfo = Object.keys(episode.info ?? {}).length > 0;
  const facts = [
    ["Reward", h("b", formatScore(episode.reward))],
    ["Advantage", advantageText(episode.advantage)],
    ...numbersIn(episode.parts),
    ...numbersIn(episode.metrics),
    ["Step", formatNumber(episode.step)],
    ["Source", `${episode.source} (${episode.kind})`],
    ["Task", String(episode.task_id)],
    ["Versions", episode.versions.join(", ") || "–"],
    ["Time", formatDuration(episode.seconds)],
    ...(hasInfo ? flatten(episode.info) : []),
  ];
  const definitions = facts.map(([name, value]) => [h("dt", name), h("dd", value)]);
  const siblingLinks = group.map(({ id, reward, advantage, outcome }) => {
    const props = {
      key: id,
      href: link("episode", { id }),
      class: signClass(advantage),
      "aria-current": id === episode.id && "true",
    };
    return h("a.button", props, outcome === "ok" ? formatNumber(reward, 2) : outcome);
  });
  return h(
    "aside.card",
    h("dl", definitions),
    group.length > 1 && [h("h4", "Rewards in its group"), h("div.siblings", siblingLinks)],
  );
}

/** Describe the group's common prompt once, and below it a card for each episode, with the best reward first. */
function groupSideBySide(group, currentId) {
  const prompt = sharedPrompt(group);
  const largestAdvantage = Math.max(1e-12, ...group.map(({ advantage }) => Math.abs(advantage ?? 0)));
  const rewardOf = (episode) => episode.reward ?? -Number.MAX_VALUE;
  const ranked = [...group].sort((a, b) => rewardOf(b) - rewardOf(a));
  const cards = ranked.map((episode) => {
    const { id, reward, advantage } = episode;
    const header = h(
      "header",
      h("a", { href: link("episode", { id, group: null }) }, `#${id.split("-").at(-1)}`),
      h("span", "reward ", h("b", formatScore(reward))),
      advantage != null && h("span", "advantage ", advantageText(advantage)),
    );
    const barWidth = (50 * Math.abs(advantage)) / largestAdvantage; // The bar starts in the middle.
    const bar = h("div.advantage-bar", h("i", { class: signClass(advantage), style: `width: ${barWidth}%` }));
    const props = { key: id, class: id === currentId && "current" };
    return h("div.card.sibling", props, header, bar, transcript(episode, prompt.length));
  });
  return [conversation({ entries: prompt, shared: 0 }), h("div.group", cards)];
}

/** Return the entries with which every conversation of the group starts, up to the first sampled reply. */
function sharedPrompt(group) {
  const branches = group.flatMap(seatsOf).flatMap((seat) => seat.branches);
  const [first = [], ...others] = branches.map((branch) => branch.entries);
  function isShared(entry, index) {
    const json = JSON.stringify(entry.message);
    const matches = (other) => other && !other.turn && JSON.stringify(other.message) === json;
    return !entry.turn && others.every((entries) => matches(entries[index]));
  }
  const end = first.findIndex((entry, index) => !isShared(entry, index));
  return end < 0 ? first : first.slice(0, end);
}
