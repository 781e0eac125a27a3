// What one mode shows: a chat's turns, or one completion or score. A turn has several versions once alternatives are
// chosen in it. Each version keeps the turns that followed it, so going back brings them back too.

import { button, element, figures } from "./dom.js";
import { closePanel } from "./panel.js";
import { Passage } from "./passage.js";

const MARKS = { stopped: "Stopped", failed: "Cut off by an error" };

export class Thread {
  element = element("div", { className: "thread" });
  draft = ""; // what the text box held when the user left this mode
  #root = { next: null };

  get messages() {
    return this.#turns()
      .filter(({ version }) => version.answer.tokens.length)
      .flatMap(({ question, version }) => [
        { role: "user", content: question },
        { role: "assistant", content: version.answer.content },
      ]);
  }

  // `question` is a chat's message, and `given` a completion's prompt. See `Turn` for `explore`.
  addTurn({ question, given }, answer, explore) {
    const turn = new Turn(question, given, explore, () => this.#draw());
    this.#lastVersion().next = turn;
    return turn.add(answer);
  }

  // Removes the last turn, unless the user has gone back to a version that does not lead to it.
  withdraw(version) {
    if (this.#lastVersion() !== version) return;
    (this.#turns().at(-2)?.version ?? this.#root).next = null;
    this.#draw();
  }

  clear() {
    this.#root.next = null;
    this.#draw();
  }

  #lastVersion() {
    return this.#turns().at(-1)?.version ?? this.#root;
  }

  #turns() {
    const turns = [];
    for (let turn = this.#root.next; turn; turn = turn.version.next) turns.push(turn);
    return turns;
  }

  // Turns that stay are not touched, so that they keep the focus.
  #draw() {
    const wanted = this.#turns().map((turn) => turn.element);
    [...this.element.children].filter((child) => !wanted.includes(child)).forEach((child) => child.remove());
    this.element.append(...wanted.slice(this.element.children.length));
    closePanel();
  }
}

class Turn {
  version = null;
  #versions = [];
  #given;
  #explore;
  #onChange;
  #body = element("div");
  #position = element("span");
  #back = button("Back", () => this.#step(-1));
  #forward = button("Forward", () => this.#step(1));
  #pager = element("nav", { className: "pager", ariaLabel: "Versions" }, this.#back, this.#position, this.#forward);

  // `explore(turn, start, tokens)` is called when an alternative is chosen in the version that is shown.
  constructor(question, given, explore, onChange) {
    this.question = question;
    this.#given = given;
    this.#explore = explore;
    this.#onChange = onChange;
    const asked = question === undefined ? [] : [element("p", { className: "text user" }, question)];
    this.element = element("article", {}, ...asked, this.#body, this.#pager);
  }

  // A new version stands right after the one that it came from, so Back leads there.
  add(answer) {
    const version = new Version(answer, this.#given, (start, tokens) => this.#explore(this, start, tokens));
    this.#versions.splice(this.#versions.indexOf(this.version) + 1, 0, version);
    this.#show(version);
    return version;
  }

  #step(by) {
    this.#show(this.#versions[this.#versions.indexOf(this.version) + by]);
    [this.#back, this.#forward].find((each) => !each.disabled).focus();
  }

  #show(version) {
    const index = this.#versions.indexOf(version);
    this.version = version;
    this.#body.replaceChildren(version.element);
    this.#position.textContent = `${index + 1} of ${this.#versions.length}`;
    this.#back.disabled = index === 0;
    this.#forward.disabled = index === this.#versions.length - 1;
    this.#pager.hidden = this.#versions.length === 1;
    this.#onChange();
  }
}

class Version {
  next = null; // the turn that follows
  #passage;
  #status = element("p", { className: "status", role: "status" });
  #figures = element("dl", { className: "figures" });

  constructor(answer, given, branch) {
    this.answer = answer;
    this.#passage = new Passage(given, branch);
    this.element = element("div", { className: "version" }, this.#passage.element, this.#status, this.#figures);
    this.update();
  }

  update() {
    const { answer } = this;
    const waits = !answer.finish && !answer.hasNewTokens;
    this.#passage.update(answer);
    this.#passage.element.ariaBusy = String(!answer.finish);
    this.#status.classList.toggle("working", waits);
    this.#status.textContent = waits ? "Reading the prompt" : (MARKS[answer.finish] ?? "");
    if (answer.finish) this.#figures.replaceChildren(...figures(answer.figures));
  }
}
