// Draws tokens and their alternatives. What the model wrote only ever goes in as text.

const summary = document.getElementById("summary");
const alternatives = document.getElementById("alternatives");
const entries = new WeakMap();
let current = null;

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// One answer. It is a single stop for the Tab key, and the arrow keys move within it.
export class Passage {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #empty = true;

  constructor() {
    this.element = element("div", "", "passage");
    this.element.addEventListener("mouseover", ({ target }) => inspect(target));
    this.element.addEventListener("focusin", ({ target }) => this.#enter(target));
    this.element.addEventListener("keydown", (event) => this.#move(event));
  }

  add(entry) {
    const special = entry.bytes.length === 0;
    const text = special ? entry.token : this.#decoder.decode(new Uint8Array(entry.bytes), { stream: true });
    const token = element("span", text, "token");
    token.classList.toggle("special", special);
    token.classList.toggle("partial", text === "");
    token.classList.toggle("newline", text.startsWith("\n"));
    token.classList.toggle("unscored", entry.logprob === null);
    token.style.setProperty("--p", share(entry.logprob));
    token.tabIndex = this.#empty ? 0 : -1;
    this.#empty = false;
    entries.set(token, entry);
    this.element.append(token);
  }

  #enter(token) {
    this.element.querySelector("[tabindex='0']").tabIndex = -1;
    token.tabIndex = 0;
    inspect(token);
  }

  #move(event) {
    const next = {
      ArrowLeft: event.target.previousElementSibling,
      ArrowRight: event.target.nextElementSibling,
      Home: this.element.querySelector(".token"),
      End: this.element.lastElementChild,
    }[event.key];
    if (!entries.has(next)) return;
    event.preventDefault();
    next.focus();
  }
}

export function forgetInspected() {
  current = null;
  summary.textContent = "Point at a token, or focus it.";
  alternatives.replaceChildren();
}

function inspect(token) {
  const entry = entries.get(token);
  if (!entry) return;
  current?.classList.remove("current");
  current?.removeAttribute("aria-describedby");
  current = token;
  token.classList.add("current");
  token.setAttribute("aria-describedby", "summary alternatives");
  if (entry.logprob === null) {
    summary.textContent = "Nothing comes before the first token, so it has no probability.";
    alternatives.replaceChildren();
    return;
  }
  const isChosen = ([name, logprob]) => name === entry.token && Math.abs(logprob - entry.logprob) < 1e-4;
  const rows = entry.alternatives.some(isChosen) ? entry.alternatives : [...entry.alternatives, [entry.token, entry.logprob]];
  summary.textContent = `${visible(entry.token)} has logprob ${entry.logprob.toFixed(3)}`;
  alternatives.replaceChildren(...rows.map((row) => alternativeRow(row, isChosen(row))));
}

function alternativeRow([token, logprob], chosen) {
  const row = element("tr", "", chosen ? "chosen" : "");
  const percent = 100 * Math.exp(logprob);
  row.style.setProperty("--p", share(logprob));
  row.append(element("td", visible(token)), element("td", percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`));
  return row;
}

function share(logprob) {
  return `${(100 * Math.exp(logprob)).toFixed(1)}%`;
}

function visible(token) {
  return token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}
