// The one filter. Episodes obey all of it, and charts its kind, source and steps.

import { h } from "./dom.js";
import { FILTER, adjust, noFilter, param } from "./place.js";

const TYPING_MS = 250;

export function typed(name, props) {
  const oninput = ({ target }) => {
    clearTimeout(target.timer);
    target.timer = setTimeout(() => target.isConnected && adjust({ [name]: target.value }), TYPING_MS);
  };
  return h("input", { key: name, name, value: param(name), oninput, autocomplete: "off", ...props });
}

function choice(name, words) {
  const options = [...new Set([...words, param(name)])]
    .filter(Boolean)
    .map((word) => h("option", { key: word, value: word }, word));
  const onchange = ({ target }) => adjust({ [name]: target.value });
  const props = { key: name, name, value: param(name), onchange, "aria-label": name, class: param(name) && "set" };
  return h("select", props, h("option", { value: "" }, `Any ${name}`), options);
}

function range(name) {
  const end = (which) =>
    typed(`${name}_${which}`, { type: "number", step: "any", placeholder: which, "aria-label": `${name} ${which}` });
  return h("span.field", { key: name }, name[0].toUpperCase() + name.slice(1), end("min"), end("max"));
}

/** `words` are the run's kinds, sources and outcomes. A field that would do nothing shows only while it is set. */
export function filterBar(words, ...extras) {
  const named = words.source.length > 0;
  const episodes = named && "outcome" in words;
  const clear = ({ target }) => {
    target.focus();
    adjust(noFilter());
  };
  return h(
    "div.filter",
    (episodes || param("text")) &&
      typed("text", { type: "search", placeholder: "Search episodes", "aria-label": "text" }),
    ["kind", "source"].map((name) => (named || param(name)) && choice(name, words[name])),
    (episodes || param("outcome")) && choice("outcome", [...(words.outcome ?? []), "running"]),
    (episodes || param("reward_min") || param("reward_max")) && range("reward"),
    range("step"),
    FILTER.some(param) && h("button", { onclick: clear }, "Clear"),
    extras,
  );
}
