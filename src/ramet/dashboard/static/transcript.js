// Draws the messages of an episode. branches.js defines the seats, branches and entries that are drawn here.
// A model or a tool wrote these messages, so any field may have any type, and all of it is shown only as text.

import { seatsOf } from "./branches.js";
import { h } from "./dom.js";
import { badge, formatCount, formatNumber, formatSigned, signClass } from "./format.js";
import { param } from "./url.js";

/** A longer text gets a scroll bar of its own. */
const LONG_TEXT_CHARACTERS = 3000;
/** Of a prompt with more messages, those before the last user message are folded. */
const LONG_PROMPT_MESSAGES = 4;
/** A token with this log-probability, or a lower one, gets the strongest colour. */
const UNLIKELY_LOGPROB = -6;
const EMBEDDED_IMAGE = /^data:image\/(png|jpeg|gif|webp|bmp);base64,[\w+/=]+$/;

const FAILURE_BY_SCOPE = {
  episode: "This episode failed",
  worker: "Its worker process failed",
  group: "The scoring of its whole group failed",
};
const FAILURE_BY_OUTCOME = {
  timeout: "This episode timed out",
  miss: "The agent could not use the model's reply",
};

/** Describe all conversations of an episode, each without its first `skipped` messages. */
export function transcript(episode, skipped = 0) {
  const seats = seatsOf(episode);
  const columns = seats.map((seat) => {
    const isBranched = seat.branches.length > 1;
    const conversations = seat.branches.map((branch, index) =>
      conversation(branch, isBranched && `Branch ${index + 1}`, skipped),
    );
    const needsHeading = seats.length > 1 || seat.model;
    return h("div.seat", { key: seat.name }, needsHeading && seatHeading(seat, episode), conversations);
  });
  return [failureBox(episode), h("div.seats", columns), episode.outcome === "running" && runningNote(episode)];
}

function seatHeading({ name, model }, episode) {
  const reward = episode.seat_rewards?.[name];
  const advantage = episode.seat_advantages?.[name];
  return h(
    "h3",
    `Seat ${name}`,
    model && badge("frozen", `frozen: ${model}`),
    reward != null && h("span.muted", `reward ${formatNumber(reward)}`),
    advantage != null && h("span", { class: signClass(advantage) }, `advantage ${formatSigned(advantage)}`),
  );
}

function failureBox({ outcome, scope, cause, error }) {
  if (outcome === "ok" || outcome === "running") return null;
  let title = FAILURE_BY_SCOPE[scope ?? "episode"];
  if (scope !== "group") title = FAILURE_BY_OUTCOME[outcome] ?? title;
  return h("div.failure", h("b", title), " ", badge(outcome, cause ?? outcome), h("pre", error));
}

function runningNote({ unanswered }) {
  const text = unanswered.length ? " Waiting for the model." : " Waiting for the environment.";
  return h("p.muted", badge("running"), text);
}

/** Describe one branch. What an earlier branch has shown is folded, and so is the start of a long prompt. */
export function conversation({ entries, shared }, heading, skipped = 0) {
  const foldEnd = Math.max(shared || foldablePromptLength(entries), skipped);
  const folded = entries.slice(skipped, foldEnd);
  const reason = shared ? "as in an earlier branch" : "earlier in the prompt";
  const summary = h("summary", `${formatCount(folded.length, "message")} ${reason}`);
  return h(
    "div.branch",
    heading && h("h4", heading),
    folded.length > 0 && h("details", summary, messageList(folded)),
    messageList(entries.slice(foldEnd)),
  );
}

/** Return how many messages come before the last user message of a long first prompt, or 0 for a short one. */
function foldablePromptLength(entries) {
  const firstReply = entries.findIndex((entry) => entry.turn);
  const prompt = firstReply < 0 ? entries : entries.slice(0, firstReply);
  if (prompt.length <= LONG_PROMPT_MESSAGES) return 0;
  const lastQuestion = prompt.findLastIndex(({ message }) => message.role === "user");
  return Math.max(0, lastQuestion);
}

/** Describe consecutive messages. The result of a tool call is shown under its call, and not as a message. */
function messageList(entries) {
  const shownAsResults = new Set();
  return entries.map((entry, index) => {
    if (shownAsResults.has(entry)) return null;
    const toolCalls = Array.isArray(entry.message.tool_calls) ? entry.message.tool_calls : [];
    const results = leadingToolResults(entries.slice(index + 1));
    const calls = toolCalls.map((call) => {
      // A result without an id goes to the first call that has no result yet.
      const answersCall = ({ message }) => [call?.id, undefined].includes(message.tool_call_id);
      const result = results.find((candidate) => !shownAsResults.has(candidate) && answersCall(candidate));
      shownAsResults.add(result);
      return toolCallBox(call?.function ?? {}, result?.message);
    });
    return messageBox(entry, calls);
  });
}

function leadingToolResults(entries) {
  const end = entries.findIndex(({ message }) => message.role !== "tool");
  return end < 0 ? entries : entries.slice(0, end);
}

function messageBox({ message, turn }, calls) {
  const role = asText(message.role);
  const reasoning = message.reasoning_content ?? message.reasoning ?? message.thinking;
  const hidesReasoning = Boolean(param("hide_reasoning"));
  const showsTokens = Boolean(param("tokens")) && turn?.tokens?.length > 0;
  const header = h(
    "header",
    h("b", role),
    turn && turnDetails(turn),
    reasoning && hidesReasoning && !showsTokens && badge("hidden", "reasoning hidden"),
  );
  const body = showsTokens
    ? colouredTokens(turn)
    : [reasoning && !hidesReasoning && h("div.reasoning", drawContent(reasoning)), drawContent(message.content)];
  const errors = (turn?.tool_errors ?? []).map((error) =>
    h("div.failure", h("b", "A tool call of this turn failed"), h("pre", error)),
  );
  return h("article.message", { class: turn && "sampled", "data-role": role }, header, body, calls, errors);
}

function turnDetails({ completion_tokens, versions, finish_reason, train, model }) {
  const policyVersions = versions.length > 0 && ` · version ${versions.join(", ")}`;
  return [
    h("span.muted", formatCount(completion_tokens, "token"), policyVersions),
    finish_reason !== "stop" && badge("cut", finish_reason === "context" ? "context full" : "cut off"),
    !train && !model && badge("frozen", "not trained"),
  ];
}

function toolCallBox({ name, arguments: args }, result) {
  const summary = h("summary", h("b", asText(name)), `(${asText(args)})`);
  if (!result) return h("details.call", summary, h("p.muted", "No result was recorded."));
  return h("details.call", summary, drawContent(result.content) || h("p.muted", "The result is empty."));
}

function asText(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}

/** Describe a message's content, which is a text or a list of parts. An empty text gives "". */
function drawContent(content) {
  if (Array.isArray(content)) return content.map(drawPart);
  const text = content == null ? "" : asText(content);
  return text && h("div.prose", { class: text.length > LONG_TEXT_CHARACTERS && "long" }, text);
}

/** An image at a web address is not loaded, since opening an episode must not send a request to anyone. */
function drawPart(part) {
  const url = part?.image_url?.url;
  if (!url) return drawContent(part?.text ?? part);
  if (EMBEDDED_IMAGE.test(url)) return h("img", { src: url, alt: "An image in the message" });
  return h("p.muted", `An image that cannot be shown: ${asText(url).slice(0, 100)}`);
}

/** Describe the sampled tokens of a turn. The less likely a token was, the stronger its colour. */
function colouredTokens(turn) {
  const spans = turn.tokens.map((token, index) => {
    const logprob = turn.logprobs[index] ?? 0;
    const surprise = Math.min(1, logprob / UNLIKELY_LOGPROB);
    const probability = Math.exp(logprob);
    const title = `p = ${formatNumber(probability)}, log p = ${formatNumber(logprob)}, id ${turn.token_ids[index]}`;
    return h("span.token", { title, style: `--surprise: ${surprise.toFixed(3)}` }, token);
  });
  return h("div.prose", spans);
}
