import { chunks, modelName, tokensOf } from "./api.js";
import { Passage, element, forgetInspected } from "./tokens.js";

const ALTERNATIVES = 10;
const WORDS = { chat: ["Message", "Send"], complete: ["Prompt", "Complete"], score: ["Text to score", "Score"] };

const byId = (id) => document.getElementById(id);
const form = byId("form");
const fields = form.elements;
let history = [];
let running = null;

function request(mode, text) {
  if (mode === "score") return ["completions", { prompt: text, echo: true, max_tokens: 0, logprobs: ALTERNATIVES }];
  const sampling = { temperature: fields.temperature.valueAsNumber, max_tokens: fields.maxTokens.valueAsNumber };
  if (mode === "complete") return ["completions", { ...sampling, prompt: text, logprobs: ALTERNATIVES }];
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...history, { role: "user", content: text }];
  return ["chat/completions", { ...sampling, messages, logprobs: true, top_logprobs: ALTERNATIVES }];
}

async function run() {
  const [mode, text] = [fields.mode.value, fields.text.value];
  if (mode !== "chat") clear();
  const passage = new Passage();
  const shown = mode === "chat" ? [element("p", text, "user"), passage.element] : [passage.element];
  if (mode === "complete") passage.element.append(element("span", text, "given"));
  byId("output").append(...shown);
  const answer = { text: "", logprobs: [], started: performance.now() };
  setRunning(new AbortController());
  try {
    for await (const chunk of chunks(...request(mode, text), fields.key.value, running.signal)) {
      take(chunk, answer, passage);
    }
    showUsage(mode, answer);
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
  }
  setRunning(null);
  if (answer.logprobs.length === 0) shown.forEach((part) => part.remove());
  else if (mode === "chat" && passage.element.isConnected) remember(text, answer.text);
}

function take(chunk, answer, passage) {
  answer.usage = chunk.usage;
  byId("model").textContent = chunk.model;
  for (const choice of chunk.choices) {
    answer.text += choice.text ?? choice.delta.content ?? "";
    answer.finish = choice.finish_reason;
    answer.first ??= performance.now();
    for (const entry of tokensOf(choice)) {
      passage.add(entry);
      answer.logprobs.push(entry.logprob);
    }
  }
}

function remember(question, answer) {
  history.push({ role: "user", content: question }, { role: "assistant", content: answer });
  if (fields.text.value === question) fields.text.value = "";
}

function showUsage(mode, { usage, logprobs, finish, started, first }) {
  const seconds = (performance.now() - started) / 1000;
  const scored = logprobs.filter((logprob) => logprob !== null);
  const sum = scored.reduce((a, b) => a + b, 0);
  const figures = { Prompt: usage.prompt_tokens, Cached: usage.prompt_tokens_details.cached_tokens };
  if (mode !== "score") {
    Object.assign(figures, { Generated: usage.completion_tokens, Finish: finish });
    figures["First token"] = `${Math.round(first - started)} ms`;
  }
  figures["Tokens/s"] = (logprobs.length / seconds).toFixed(1);
  if (mode === "score") figures["Total logprob"] = sum.toFixed(2);
  if (scored.length) figures.Perplexity = Math.exp(-sum / scored.length).toFixed(2);
  for (const [name, value] of Object.entries(figures)) {
    byId("usage").appendChild(element("div")).append(element("dt", name), element("dd", value));
  }
}

function showError(error) {
  byId("error").textContent = error.status === 401 ? "This server needs its API key." : error.message;
  if (error.status === 401) {
    byId("key").hidden = false;
    fields.key.focus();
  }
}

function setRunning(controller) {
  running = controller;
  if (!controller && document.activeElement === byId("stop")) fields.text.focus();
  byId("stop").disabled = !controller;
  byId("output").ariaBusy = String(Boolean(controller));
  if (controller) ["error", "usage"].forEach((id) => byId(id).replaceChildren());
}

function clear() {
  running?.abort();
  history = [];
  ["output", "error", "usage"].forEach((id) => byId(id).replaceChildren());
  forgetInspected();
}

function showMode() {
  const mode = fields.mode.value;
  [byId("text-label").textContent, byId("run").textContent] = WORDS[mode];
  for (const part of form.querySelectorAll("[data-modes]")) part.hidden = !part.dataset.modes.includes(mode);
  clear();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) run();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
byId("modes").addEventListener("change", showMode);

showMode();
modelName().then((name) => (byId("model").textContent = name), showError);
