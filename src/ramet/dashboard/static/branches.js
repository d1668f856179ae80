// Rebuilds conversations from an episode record, which only lists model calls ("turns") with a prompt and a reply each.
//
// A turn whose prompt starts with a whole earlier conversation continues that conversation. Any other turn starts a new
// branch, as happens when an agent rewrites its history. Each seat (a role in the episode) has its own branches.
//
//   seat    {name, model, branches}
//   branch  {entries, shared}, where `shared` counts the leading entries that an earlier branch has too
//   entry   {index, message, turn}, where `index` is the message's place in the record, and only a reply has a `turn`

/** Return the seats of an episode record, in the order of their first turns. */
export function seatsOf(episode) {
  const contentKeys = episode.messages.map(contentKey);
  const seats = new Map();

  /** Count the leading messages that a branch has in common with a prompt, which is a list of message indices. */
  function commonLength({ entries }, prompt) {
    const difference = prompt.findIndex((index, place) => contentKeys[index] !== contentKeys[entries[place]?.index]);
    return difference < 0 ? prompt.length : difference;
  }

  /** Add a model call to a seat. `turn` is undefined for a call that got no reply. */
  function addCall(name, model, prompt, turn) {
    if (!seats.has(name)) seats.set(name, { name, model, branches: [] });
    const { branches } = seats.get(name);
    const entries = prompt.map((index) => ({ index, message: episode.messages[index] }));
    if (turn) entries.push({ index: turn.reply, message: episode.messages[turn.reply], turn });

    const continued = branches.findLast((branch) => commonLength(branch, prompt) === branch.entries.length);
    if (continued) {
      continued.entries.push(...entries.slice(continued.entries.length));
    } else {
      const shared = Math.max(0, ...branches.map((branch) => commonLength(branch, prompt)));
      branches.push({ entries, shared });
    }
  }

  /** The record does not say which seat made an unanswered call, so take the one with the most similar conversation. */
  function likeliestSeatName(prompt) {
    const overlap = (seat) => Math.max(...seat.branches.map((branch) => commonLength(branch, prompt)));
    const candidates = [...seats.values()].filter((seat) => overlap(seat) > 0);
    candidates.sort((a, b) => overlap(b) - overlap(a));
    return candidates[0]?.name ?? (seats.size ? "unanswered" : "policy");
  }

  const prompts = promptsOf(episode);
  episode.turns.forEach((turn, index) => addCall(turn.seat, turn.model, prompts[index], turn));
  if (episode.unanswered?.length) addCall(likeliestSeatName(episode.unanswered), null, episode.unanswered);
  return [...seats.values()];
}

/** Return each turn's prompt as message indices. A long prompt is stored as a reference to an earlier one. */
function promptsOf(episode) {
  const prompts = [];
  for (const { prompt, prompt_start: start, prompt_rest: rest } of episode.turns) {
    prompts.push(prompt ?? [...prompts[start.turn].slice(0, start.count), ...rest]);
  }
  return prompts;
}

/** Return a string by which messages are compared. An agent's SDK may send a reply back with other keys or spacing. */
function contentKey({ role, content, tool_calls }) {
  const calls = Array.isArray(tool_calls) ? tool_calls.map(toolCallKey) : [];
  return JSON.stringify([role, content || "", calls]);
}

function toolCallKey(call) {
  const { name, arguments: args } = call?.function ?? {};
  const json = typeof args === "string" ? args : (JSON.stringify(args) ?? ""); // The arguments may already be JSON.
  return JSON.stringify(name) + json.replace(/\s/g, "");
}
