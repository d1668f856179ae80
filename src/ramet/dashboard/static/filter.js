// The filter bar, which the views share. Episodes obey the whole filter, and charts its kind, source and steps.

import { h } from "./dom.js";
import { FILTER_PARAMS, clearedFilter, param, updateParams } from "./url.js";

/** The URL is updated once the reader has stopped typing for this long. */
const DEBOUNCE_MS = 250;

/**
 * Describe the filter bar, with any extra controls at its end.
 *
 * `categories` lists the run's values of `kind` and `source`, and of `outcome` if the view shows episodes. A field that
 * would do nothing in this view appears only while it is set.
 */
export function filterBar(categories, ...extraControls) {
  const hasSources = categories.source.length > 0;
  const showsEpisodes = hasSources && "outcome" in categories;
  const search = paramInput("text", { type: "search", placeholder: "Search episodes", "aria-label": "text" });
  return h(
    "div.filter",
    (showsEpisodes || param("text")) && search,
    (hasSources || param("kind")) && menu("kind", categories.kind),
    (hasSources || param("source")) && menu("source", categories.source),
    (showsEpisodes || param("outcome")) && menu("outcome", [...(categories.outcome ?? []), "running"]),
    (showsEpisodes || param("reward_min") || param("reward_max")) && rangeField("reward", "Reward"),
    rangeField("step", "Step"),
    FILTER_PARAMS.some(param) && h("button", { onclick: clearFilter }, "Clear"),
    extraControls,
  );
}

/** Describe an input field that is bound to the URL parameter `name`. */
export function paramInput(name, props) {
  function oninput({ target }) {
    clearTimeout(target.debounceTimer);
    target.debounceTimer = setTimeout(() => {
      if (target.isConnected) updateParams({ [name]: target.value });
    }, DEBOUNCE_MS);
  }
  return h("input", { key: name, name, value: param(name), oninput, autocomplete: "off", ...props });
}

function menu(name, values) {
  const selected = param(name);
  const choices = [...new Set([...values, selected])].filter(Boolean);
  const options = choices.map((value) => h("option", { key: value, value }, value));
  const onchange = ({ target }) => updateParams({ [name]: target.value });
  const props = { key: name, name, value: selected, onchange, "aria-label": name, class: selected && "set" };
  return h("select", props, h("option", { value: "" }, `Any ${name}`), options);
}

function rangeField(name, label) {
  const inputs = ["min", "max"].map((end) =>
    paramInput(`${name}_${end}`, { type: "number", step: "any", placeholder: end, "aria-label": `${name} ${end}` }),
  );
  return h("span.field", { key: name }, label, inputs);
}

function clearFilter({ target }) {
  target.focus(); // A field that has the focus would keep its text, and not every browser focuses a clicked button.
  updateParams(clearedFilter());
}
