// Building elements. Strings go in as text nodes, so what a model or a client wrote is never read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

export const hint = (...children) => element("p", { className: "hint" }, ...children);

// The entries of a <dl class="figures">, from names and values. A value that is undefined is left out.
export function figures(values) {
  return Object.entries(values)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}

// Where a key leads in a row of so many items. It may be past either end, and is undefined for other keys.
export function indexAfterKey({ key, altKey, metaKey }, index, length) {
  if (altKey || metaKey) return undefined; // with an arrow, these are the browser's Back and Forward
  return { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: length - 1 }[key];
}
