// A stacked bar chart, made of plain elements so that it takes any width.

import { element } from "./dom.js";

// `bars` is [{name, values}], with a value for each of the `series` names. `format` writes a value.
export function chart(title, series, bars, format) {
  const top = roundUp(Math.max(...bars.map((bar) => sum(bar.values))));
  const readout = element("p", { className: "hint readout" }, "Point at a bar, or tap it.");
  const columns = bars.map(({ name, values }) => {
    const parts = series.flatMap((each, i) => (values[i] ? [`${each} ${format(values[i])}`] : []));
    const description = `${name}: ${format(sum(values))}${parts.length ? ` (${parts.join(", ")})` : ""}`;
    const onpointerenter = () => (readout.textContent = description);
    const segments = values.flatMap((value, i) => (value ? [segment(i, value / top)] : []));
    return element("div", { className: "bar", role: "img", ariaLabel: description, onpointerenter }, ...segments);
  });
  const labels = (className, texts) => element("div", { className }, ...texts.map((text) => element("span", {}, text)));
  return element(
    "figure",
    { className: "chart" },
    element("h2", {}, title),
    labels("values", [top, top / 2, 0].map(format)),
    element("div", { className: "bars" }, ...columns),
    labels("times", [bars[0].name, bars.at(-1).name]),
    readout,
  );
}

export function legend(series) {
  return series.map((name, i) => element("li", {}, element("span", { className: `swatch series-${i}` }), name));
}

export function sum(values) {
  return values.reduce((a, b) => a + b, 0);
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
