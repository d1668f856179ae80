// Where the reader is. All of it is in the URL, as #/view?run=...&source=..., so every view can be linked to.

export const FILTER = ["kind", "source", "outcome", "step_min", "step_max", "reward_min", "reward_max", "text"];

export const view = () => location.hash.slice(2).split("?")[0] || "runs";
const params = () => new URLSearchParams(location.hash.split("?").slice(1).join("?"));
export const param = (name) => params().get(name) ?? "";
export const all = (name) => params().getAll(name);
export const filter = () => Object.fromEntries([...FILTER, "sort"].map((name) => [name, param(name)]));
export const noFilter = () => Object.fromEntries(FILTER.map((name) => [name, null]));

function query(values, start = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    start.delete(name);
    for (const one of [value].flat()) if (one != null && one !== "") start.append(name, one);
  }
  return start;
}

/** Keeps whatever `changes` does not name, but for the page of a table whose content it changes. */
export function link(to, changes = {}) {
  const reorders = [...FILTER, "sort", "run"].some((name) => name in changes);
  const dropped = { ...(to === "episode" ? {} : { id: null }), ...(reorders ? { page: null, upto: null } : {}) };
  return `#/${to}?${query({ ...dropped, ...changes }, params())}`;
}

export const freshLink = (to, values) => `#/${to}?${query(values)}`;

export function go(to, changes) {
  location.hash = link(to, changes);
}

/** As `go` within the view, and without an entry in the history. */
export function adjust(changes) {
  location.replace(link(view(), changes));
}

export function toggled(name, value) {
  return { [name]: all(name).includes(value) ? all(name).filter((one) => one !== value) : [...all(name), value] };
}

export async function ask(route, values = {}) {
  const response = await fetch(`api/${route}?${query(values)}`).catch(() => {
    throw new Error("The dashboard's server does not answer. Trying again.");
  });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
}
