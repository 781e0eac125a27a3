// The form: what it asks for in each mode, and the one request that runs at a time.

import { Answer } from "./answer.js";
import { get } from "./api.js";
import { byId, element } from "./dom.js";
import { onKeySubmitted, onSignedOut } from "./key.js";
import { closePanel } from "./panel.js";
import { Thread } from "./thread.js";

const MODES = {
  chat: { name: "chat", label: "Message", action: "Send", thread: new Thread() },
  complete: { name: "complete", label: "Prompt", action: "Complete", thread: new Thread() },
  score: { name: "score", label: "Text to score", action: "Score", thread: new Thread() },
};
const NEAR_END_PIXELS = 24;

const form = byId("form");
const fields = form.elements;
const output = byId("output");
let mode = MODES.chat;
let running = null; // {controller, thread}
let follows = true; // whether the view moves with new tokens. Scrolling up ends that, and scrolling to the end resumes it.

async function submit() {
  if (!byId("model").value && !(await listModels())) return;
  if (running) return;
  const [asked, text] = [mode, fields.text.value];
  const isChat = asked === MODES.chat;
  const answer = new Answer(byId("model").value, requestFor(text));
  if (isChat) fields.text.value = "";
  else asked.thread.clear();
  const shown = { chat: { question: text }, complete: { given: text }, score: {} }[asked.name];
  const version = asked.thread.addTurn(shown, answer, explore);
  await run(version);
  if (answer.finish === "failed" && !answer.tokens.length) {
    asked.thread.withdraw(version);
    if (isChat) giveBack(text);
  }
}

function requestFor(text) {
  if (mode === MODES.score) return { prompt: text, echo: true, max_tokens: 0 };
  if (mode === MODES.complete) return { ...sampling(), prompt: text };
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  return { ...sampling(), messages: [...system, ...mode.thread.messages, { role: "user", content: text }] };
}

// Score has no such fields, and continues from an alternative with their defaults.
function sampling() {
  const read = (field) => Number(field.disabled ? field.defaultValue : field.value);
  return { temperature: read(fields.temperature), max_tokens: read(fields.maxTokens) };
}

// A message that was refused returns to the box, ahead of whatever has been typed since.
function giveBack(message) {
  const joined = (typed) => (typed ? `${message}\n${typed}` : message);
  if (mode === MODES.chat) fields.text.value = joined(fields.text.value);
  else MODES.chat.thread.draft = joined(MODES.chat.thread.draft);
}

function explore(turn, start, tokens) {
  if (!fields.temperature.reportValidity() || !fields.maxTokens.reportValidity()) return;
  run(turn.add(turn.version.answer.branch(start, tokens, sampling())));
}

async function run(version) {
  running?.controller.abort();
  const own = { controller: new AbortController(), thread: mode.thread };
  setRunning(own);
  showError(null);
  follows = true;
  follow();
  try {
    for await (const _ of version.answer.generate(own.controller.signal)) {
      version.update();
      follow();
    }
  } catch (error) {
    showError(error);
  }
  version.update();
  follow();
  if (running === own) setRunning(null);
}

function follow() {
  if (follows) output.scrollTop = output.scrollHeight;
}

function setRunning(request) {
  running = request;
  const hadFocus = document.activeElement === byId(request ? "run" : "stop");
  byId("run").disabled = Boolean(request);
  byId("stop").disabled = !request;
  if (hadFocus) fields.text.focus(); // a disabled button would lose it to the page
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
  if (error) byId("error").scrollIntoView({ block: "nearest" });
}

// Resolves to whether there is a model to ask. Embedding and rerank models have no `max_model_len`.
async function listModels() {
  try {
    const [picker, cards] = [byId("model"), (await get("v1/models")).data];
    const names = cards.filter((card) => card.max_model_len).map((card) => card.id);
    if (!names.length) throw new Error("The server has no language model that this key may use.");
    picker.replaceChildren(...names.map((name) => element("option", { selected: name === picker.value }, name)));
    showError(null);
    return true;
  } catch (error) {
    showError(error);
    return false;
  }
}

function showMode() {
  mode.thread.draft = fields.text.value;
  mode = MODES[byId("modes").querySelector(":checked").value];
  fields.text.value = mode.thread.draft;
  fields.text.placeholder = fields.text.ariaLabel = mode.label;
  byId("run").textContent = mode.action;
  for (const label of form.querySelectorAll("[data-modes]")) {
    // Disabled too, since a browser refuses to submit a form with an invalid field, even one that it cannot show.
    label.hidden = label.control.disabled = !label.dataset.modes.split(" ").includes(mode.name);
  }
  output.replaceChildren(mode.thread.element);
  output.scrollTop = output.scrollHeight;
  closePanel();
}

function clear() {
  if (running?.thread === mode.thread) running.controller.abort();
  mode.thread.clear();
  showError(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
document.addEventListener("keydown", (event) => {
  if (event.isComposing) return; // an input method uses both keys itself
  if (event.key === "Escape" && running) running.controller.abort();
  else if (event.key === "Escape") closePanel();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
output.addEventListener("scroll", () => {
  follows = output.scrollHeight - output.scrollTop - output.clientHeight < NEAR_END_PIXELS;
});
byId("stop").addEventListener("click", () => running?.controller.abort());
byId("clear").addEventListener("click", clear);
byId("modes").addEventListener("change", showMode);
onKeySubmitted(async () => (await listModels()) && fields.text.focus());
onSignedOut(() => location.reload());
addEventListener("pageshow", listModels);

showMode();
