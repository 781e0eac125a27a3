// The panel of alternatives. It follows the pointer until a piece is chosen, and then stays with that one.

import { ALTERNATIVES } from "./answer.js";
import { button, byId, element } from "./dom.js";
import { branchesOf, endsInsideCharacter, labelOf, logprobOf } from "./tokens.js";

const panel = byId("panel");
let shown = null;

const hasChoice = () => panel.classList.contains("open");

export function preview(piece) {
  if (!hasChoice()) show(piece);
}

export function choose(piece) {
  show(piece);
  panel.classList.add("open");
  panel.scrollIntoView({ block: "nearest" });
  piece.span.scrollIntoView({ block: "nearest" }); // in a narrow window, the panel has just taken room from the text
}

// Tab would have to pass the later answers, each of which takes the panel over.
export function enterPanel(piece) {
  choose(piece);
  panel.querySelector(".chosen")?.focus();
}

export function closePanel() {
  if (panel.contains(document.activeElement)) shown?.span.focus({ preventScroll: true });
  mark(null);
  panel.classList.remove("open");
  byId("summary").textContent = "Point at a token, or click it to keep it here.";
  byId("alternatives").replaceChildren();
  byId("ranges").hidden = true;
}

// The style sheet turns --p into a colour or a bar.
export function showProbability(target, logprob) {
  target.style.setProperty("--p", `${(100 * Math.exp(logprob)).toFixed(1)}%`);
}

function show(piece) {
  mark(piece);
  const { tokens } = piece;
  const logprob = logprobOf(tokens);
  const branches = logprob === null ? [] : branchesOf(tokens, ALTERNATIVES);
  const split = tokens.length > 1 ? `, over ${tokens.length} tokens` : "";
  byId("summary").textContent =
    logprob === null
      ? "Nothing comes before the first token, so it has no probability."
      : `${labelOf(tokens)} has ${percent(logprob)}, or logprob ${logprob.toFixed(3)}${split}`;
  byId("alternatives").replaceChildren(...branches.map((branch) => alternative(piece, branch)));
  byId("ranges").hidden = !branches.some(endsInsideCharacter);
}

function mark(piece) {
  shown?.span.classList.remove("current");
  shown?.span.removeAttribute("aria-describedby");
  shown = piece;
  byId("fixed").hidden = !piece || Boolean(piece.continueWith);
  byId("continue").hidden = !byId("fixed").hidden;
  shown?.span.classList.add("current");
  shown?.span.setAttribute("aria-describedby", "summary");
}

function alternative(piece, branch) {
  const className = branch === piece.tokens ? "chosen" : "";
  const state = piece.continueWith ? { title: "Continue from here" } : { ariaDisabled: "true" };
  const row = button("", () => piece.continueWith?.(branch), { className, ...state });
  row.append(element("bdi", {}, labelOf(branch)), element("span", {}, percent(logprobOf(branch))));
  showProbability(row, logprobOf(branch));
  return element("li", {}, row);
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.01 ? "<0.01%" : `${value.toFixed(2)}%`;
}

byId("alternatives").addEventListener("keydown", (event) => {
  const { previousSibling, nextSibling } = event.target.parentElement;
  const row = { ArrowUp: previousSibling, ArrowDown: nextSibling }[event.key];
  if (!row) return;
  event.preventDefault();
  row.firstChild.focus();
});
byId("close").addEventListener("click", closePanel);
closePanel();
