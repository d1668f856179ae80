// Calls the dashboard's server. Its routes are defined in dashboard/app.py.

import { toQuery } from "./url.js";

/** GET `api/<route>` with these query parameters, and return its JSON. An error's message is fit for the reader. */
export async function fetchJson(route, values = {}) {
  let response;
  try {
    response = await fetch(`api/${route}?${toQuery(values)}`);
  } catch {
    throw new Error("The dashboard's server does not answer. Trying again.");
  }
  if (response.ok) return response.json();
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}
