// A stacked bar chart, made of plain elements so that it takes any width. It is one stop for the Tab key, and the
// arrow keys move within it.

import { sum } from "./amounts.js";
import { element, indexAfterKey } from "./dom.js";

// `bars` is [{name, values}], with a value for each of the `series` names. `format` writes a value.
export function chart(title, series, bars, format) {
  const top = roundUp(Math.max(...bars.map((bar) => sum(bar.values))));
  const readout = element("p", { className: "hint readout" }, "Point at a bar, tap it, or use the arrow keys.");
  const columns = bars.map(({ name, values }) => {
    const parts = series.flatMap((each, i) => (values[i] ? [`${each} ${format(values[i])}`] : []));
    const description = `${name}: ${format(sum(values))}${parts.length ? ` (${parts.join(", ")})` : ""}`;
    const read = () => (readout.textContent = description);
    const segments = values.flatMap((value, i) => (value ? [segment(i, value / top)] : []));
    const properties = { className: "bar", role: "img", ariaLabel: description, tabIndex: -1 };
    return element("div", { ...properties, onpointerenter: read, onfocus: read }, ...segments);
  });
  columns.at(-1).tabIndex = 0;
  const labels = (className, texts) => element("div", { className }, ...texts.map((text) => element("span", {}, text)));
  return element(
    "figure",
    { className: "chart" },
    element("h2", {}, title),
    labels("values", [top, top / 2, 0].map(format)),
    element(
      "div",
      { className: "bars", role: "group", ariaLabel: title, onkeydown: (event) => move(columns, event) },
      ...columns,
    ),
    labels("times", [bars[0].name, bars.at(-1).name]),
    readout,
  );
}

export function legend(series) {
  return series.map((name, i) => element("li", {}, element("span", { className: `swatch series-${i}` }), name));
}

function move(columns, event) {
  const target = columns[indexAfterKey(event, columns.indexOf(event.target), columns.length)];
  if (!target) return;
  event.preventDefault();
  columns.forEach((column) => (column.tabIndex = column === target ? 0 : -1));
  target.focus();
}

function segment(seriesIndex, share) {
  const made = element("div", { className: `series-${seriesIndex}` });
  made.style.height = `${100 * share}%`;
  return made;
}

// To a number whose half is round too.
function roundUp(value) {
  if (!value) return 2;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}
