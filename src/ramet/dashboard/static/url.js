// Reads and changes the page's state. All of it is in the URL, as `#/<view>?run=...&source=...`, so that every view can
// be linked to. Changing the URL is what makes app.js draw the page again.

/** The parameters that make up the episode filter. They match `EpisodeFilter` on the server. */
export const FILTER_PARAMS = ["kind", "source", "outcome", "step_min", "step_max", "reward_min", "reward_max", "text"];

export function currentView() {
  return location.hash.slice("#/".length).split("?")[0] || "runs";
}

function currentParams() {
  const [, ...query] = location.hash.split("?");
  return new URLSearchParams(query.join("?"));
}

/** Return a parameter's value, or "" if it is not set. */
export function param(name) {
  return currentParams().get(name) ?? "";
}

/** Return all values of a parameter that may be repeated, such as `run`. */
export function paramValues(name) {
  return currentParams().getAll(name);
}

/** Return the filter and the sort order, to send to the server. */
export function currentFilter() {
  return Object.fromEntries([...FILTER_PARAMS, "sort"].map((name) => [name, param(name)]));
}

/** Return the changes that clear the filter. */
export function clearedFilter() {
  return Object.fromEntries(FILTER_PARAMS.map((name) => [name, null]));
}

/** Return the changes that add `value` to a repeated parameter, or remove it if it is there. */
export function toggledValue(name, value) {
  const values = paramValues(name);
  return { [name]: values.includes(value) ? values.filter((other) => other !== value) : [...values, value] };
}

/** Set `values` in a query. An array repeats its parameter, and null or "" removes it. */
export function toQuery(values, query = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const item of [value].flat()) {
      if (item != null && item !== "") query.append(name, item);
    }
  }
  return query;
}

/** Return the URL of a view with the current parameters, after applying `changes` to them. */
export function link(view, changes = {}) {
  const stale = {};
  if (view !== "episode") stale.id = null;
  const changesTheTable = [...FILTER_PARAMS, "sort", "run"].some((name) => name in changes);
  if (changesTheTable) Object.assign(stale, { page: null, upto: null });
  return `#/${view}?${toQuery({ ...stale, ...changes }, currentParams())}`;
}

/** Return the URL of a view with only the given parameters. */
export function freshLink(view, values) {
  return `#/${view}?${toQuery(values)}`;
}

/** Go to another view, with an entry in the browser's history. */
export function navigate(view, changes) {
  location.hash = link(view, changes);
}

/** Change parameters of the current view, without an entry in the browser's history. */
export function updateParams(changes) {
  location.replace(link(currentView(), changes));
}
