// One episode, or its whole group side by side.

import { seatsOf } from "./branches.js";
import { h } from "./dom.js";
import { filterBar } from "./filter.js";
import { badge, duration, flatten, number, score, sign, signed } from "./format.js";
import { adjust, ask, filter, freshLink, go, link, param } from "./place.js";
import { conversation, transcript } from "./transcript.js";

const flip = (name) => () => adjust({ [name]: param(name) ? null : 1 });

export async function episodeView([run]) {
  const id = param("id");
  const found = await ask("episode", { run: run.name, id, ...filter() });
  const { episode, group, previous, next, indexed } = found;
  const open = (id) => () => id && go("episode", { id });
  const keys = { Escape: () => go("episodes"), g: flip("group"), r: flip("hide_reasoning"), t: flip("tokens") };
  Object.assign(keys, { j: open(next), ArrowRight: open(next), k: open(previous), ArrowLeft: open(previous) });
  if (!episode) return { indexed, keys, page: h("p.empty", missing(id, run, indexed)) };
  const permanent = freshLink("episode", { run: run.name, id });
  const page = [
    filterBar(found.words),
    h(
      "div.heading",
      h("h1", h("a", { href: permanent, title: "The permanent link" }, id)),
      badge(episode.outcome),
      toolbar(found),
    ),
    param("tokens") && h("p.scale.muted", "likely", h("i"), "unlikely (log p ≤ −6)"),
    param("group")
      ? sideBySide(group, id)
      : h("div.episode", { key: id }, h("div", transcript(episode)), facts(episode, group)),
  ];
  return { indexed, keys, page };
}

function missing(id, run, indexed) {
  if (indexed < 1) return `Looking for ${id}…`;
  if (run.status === "running") return `${id} is not recorded yet. An episode is written once its step is done.`;
  return `This run has no episode ${id}. A resume may have rewound it.`;
}

function toolbar({ previous, next, place, count }) {
  const step = (id, label, key) => h("a.button", { key, href: id && link("episode", { id }) }, label, h("kbd", key));
  const toggle = (name, label, key, on = Boolean(param(name))) =>
    h("button", { key, onclick: flip(name), "aria-pressed": `${on}` }, label, h("kbd", key));
  return h(
    "nav.toolbar",
    toggle("group", "Group", "g"),
    toggle("hide_reasoning", "Reasoning", "r", !param("hide_reasoning")),
    toggle("tokens", "Log-probabilities", "t"),
    h(
      "span.field",
      step(previous, "Previous", "k"),
      place && h("span.muted", `${number(place)} of ${number(count)}`),
      step(next, "Next", "j"),
    ),
  );
}

function facts(episode, group) {
  const named = (name) => Object.entries(episode[name] ?? {}).map(([key, value]) => [key, number(value)]);
  const info = Object.keys(episode.info ?? {}).length ? flatten(episode.info) : [];
  const rows = [
    ["Reward", h("b", score(episode.reward))],
    ["Advantage", h("b", { class: sign(episode.advantage) }, signed(episode.advantage))],
    ...named("parts"),
    ...named("metrics"),
    ["Step", number(episode.step)],
    ["Source", `${episode.source} (${episode.kind})`],
    ["Task", String(episode.task_id)],
    ["Versions", episode.versions.join(", ") || "–"],
    ["Time", duration(episode.seconds)],
    ...info,
  ];
  const siblings = group.map(({ id, reward, advantage, outcome }) => {
    const props = {
      key: id,
      href: link("episode", { id }),
      class: sign(advantage),
      "aria-current": id === episode.id && "true",
    };
    return h("a.button", props, outcome === "ok" ? number(reward, 2) : outcome);
  });
  const list = h(
    "dl",
    rows.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
  return h("aside.card", list, group[1] && [h("h4", "Rewards in its group"), h("div.siblings", siblings)]);
}

function sideBySide(group, current) {
  const prompt = sharedPrompt(group);
  const largest = Math.max(1e-12, ...group.map(({ advantage }) => Math.abs(advantage ?? 0)));
  const ranked = [...group].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
  const cards = ranked.map((episode) => {
    const { id, reward, advantage } = episode;
    const header = h(
      "header",
      h("a", { href: link("episode", { id, group: null }) }, `#${id.split("-").at(-1)}`),
      h("span", "reward ", h("b", score(reward))),
      advantage != null && h("span", "advantage ", h("b", { class: sign(advantage) }, signed(advantage))),
    );
    const bar = h(
      "div.pull",
      h("i", { class: sign(advantage), style: `width: ${(50 * Math.abs(advantage)) / largest}%` }),
    );
    return h(
      "div.card.sibling",
      { key: id, class: id === current && "current" },
      header,
      bar,
      transcript(episode, prompt.length),
    );
  });
  return [conversation({ steps: prompt, shared: 0 }), h("div.group", cards)];
}

/** The messages with which every conversation of the group opens. */
function sharedPrompt(group) {
  const [first = [], ...others] = group.flatMap(seatsOf).flatMap((seat) => seat.branches.map((branch) => branch.steps));
  const same = (step, other) => other && !other.turn && JSON.stringify(step.message) === JSON.stringify(other.message);
  const end = first.findIndex((step, n) => step.turn || !others.every((steps) => same(step, steps[n])));
  return end < 0 ? first : first.slice(0, end);
}
