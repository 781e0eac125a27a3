// Draws an answer's tokens, coloured by probability. It is one stop for the Tab key, and the arrow keys move within it.

import { element, indexAfterKey } from "./dom.js";
import { choose, enterPanel, preview, showProbability } from "./panel.js";
import { endsInsideCharacter, isSpecial, logprobOf, meetInsideGrapheme, textOf } from "./tokens.js";

export class Passage {
  #reasoning = element("div", { className: "text" });
  #reasoningBox = element("details", { className: "reasoning", open: true, hidden: true });
  #text = element("div", { className: "text answer" });
  #pieces = []; // each {start, tokens, span, continueWith}
  #pieceOf = new WeakMap(); // by span
  #drawnTokens = 0;
  #reasoningPieces = 0;
  #tabStop = null;
  #branch;

  // `given` is text to show before the tokens. `branch(start, tokens)` is called when an alternative is chosen.
  // Without it, none can be chosen.
  constructor(given, branch) {
    this.#branch = branch;
    this.#reasoningBox.append(element("summary", {}, "Reasoning"), this.#reasoning);
    if (given) this.#text.append(element("span", { className: "given" }, given));
    this.element = element("div", { className: "passage" }, this.#reasoningBox, this.#text);
    this.#listen("mouseover", preview);
    this.#listen("click", choose);
    this.#listen("focusin", (piece) => this.#enter(piece));
    this.#listen("keydown", (piece, event) => this.#move(piece, event));
  }

  // Draws what the answer has gained since the last call.
  update({ tokens, reasoningLength, finish }) {
    while (this.#drawnTokens < tokens.length) this.#add(tokens[this.#drawnTokens], this.#drawnTokens++);
    while (this.#pieces[this.#reasoningPieces]?.start < reasoningLength) {
      this.#reasoning.append(this.#pieces[this.#reasoningPieces++].span);
      this.#reasoningBox.hidden = false;
    }
    if (finish && this.#pieces.length) this.#pieces.at(-1).span.hidden = false;
  }

  // Moves the focus to the piece that has this token, or to the last one that shows before it.
  focus(index) {
    this.#pieces.findLast(({ start, span }) => start <= index && !span.hidden)?.span.focus();
  }

  #add(token, index) {
    const last = this.#pieces.at(-1);
    if (last && endsInsideCharacter(last.tokens) && !isSpecial(token)) last.tokens.push(token);
    else this.#open(token, index);
    const [before, piece] = [this.#pieces.at(-2), this.#pieces.at(-1)];
    const texts = [before, piece].map((each) => (each ? textOf(each.tokens) : ""));
    if (texts.every(Boolean) && meetInsideGrapheme(...texts)) {
      before.tokens.push(...piece.tokens);
      this.#pieces.pop().span.remove();
      this.#reasoningPieces = Math.min(this.#reasoningPieces, this.#pieces.length);
    }
    draw(this.#pieces.at(-1));
  }

  #open(token, start) {
    const span = element("span", { className: "token", tabIndex: this.#tabStop ? -1 : 0 });
    const piece = {
      start,
      tokens: [token],
      span,
      continueWith: this.#branch && ((tokens) => this.#branch(start, tokens)),
    };
    if (this.#pieces.length) this.#pieces.at(-1).span.hidden = false;
    this.#tabStop ??= span;
    this.#pieces.push(piece);
    this.#pieceOf.set(span, piece);
    this.#text.append(span);
  }

  #listen(type, action) {
    this.element.addEventListener(type, (event) => {
      const piece = this.#pieceOf.get(event.target);
      if (piece) action(piece, event);
    });
  }

  #enter(piece) {
    this.#tabStop.tabIndex = -1;
    this.#tabStop = piece.span;
    piece.span.tabIndex = 0;
    if (piece.span.matches(":focus-visible")) choose(piece); // by keyboard. A pointer chooses when it is released.
  }

  #move(piece, event) {
    if (event.key === "Enter" && !event.ctrlKey && !event.metaKey) {
      event.preventDefault(); // or it would press the button that gets the focus
      return enterPanel(piece);
    }
    const target = indexAfterKey(event, this.#pieces.indexOf(piece), this.#pieces.length);
    if (!this.#pieces[target]) return;
    event.preventDefault();
    this.#pieces[target].span.focus();
  }
}

function draw({ tokens, span }) {
  const special = isSpecial(tokens[0]);
  span.textContent = special ? tokens[0].token : textOf(tokens);
  span.hidden = endsInsideCharacter(tokens); // until the rest of the character comes
  span.classList.toggle("special", special);
  span.classList.toggle("newline", /^\r?\n/.test(span.textContent));
  span.classList.toggle("unscored", logprobOf(tokens) === null);
  showProbability(span, logprobOf(tokens));
}
