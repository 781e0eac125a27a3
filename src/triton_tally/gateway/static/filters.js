// The usage page's filters. The URL holds them, and the forms only show them, so a link, a reload and Back all agree.

import { withQuery } from "./api.js";
import { byId, element } from "./dom.js";

const DEFAULTS = {
  period: "month",
  from: "",
  to: "",
  account: "",
  model: "",
  split: "account",
  id: "",
  outcome: "",
  before: "",
};
const FIXED_MENUS = ["period", "split", "outcome"];

const field = (name) => byId("form").elements[name] ?? byId("search").elements.namedItem(name);

// A value that its field could not hold counts as not given.
export function readFilters() {
  const query = new URLSearchParams(location.search);
  const filters = Object.fromEntries(Object.entries(DEFAULTS).map(([name, value]) => [name, query.get(name) || value]));
  for (const name of FIXED_MENUS) {
    if (![...field(name).options].some((option) => option.value === filters[name])) filters[name] = DEFAULTS[name];
  }
  for (const name of ["from", "to"]) {
    const trial = Object.assign(field(name).cloneNode(), { value: filters[name] });
    filters[name] = trial.validity.valid ? trial.value : "";
  }
  return filters;
}

// The URL for these filters with some changed. The list of requests starts again, unless `before` is one of them.
export function urlWith(changes) {
  const filters = { ...readFilters(), before: "", ...changes };
  if (filters.period !== "dates") filters.from = filters.to = "";
  const chosen = Object.entries(filters).filter(([name, value]) => value !== DEFAULTS[name]);
  return withQuery(location.pathname, Object.fromEntries(chosen));
}

export function showFilters(filters) {
  for (const [name, value] of Object.entries(filters)) {
    if (field(name) && field(name).value !== value) field(name).value = value; // setting a date would end its typing
  }
}

// Fills the menu of accounts or of models, after its "All".
export function offer(name, choices, chosen) {
  const names = new Set([...choices, chosen].filter(Boolean).sort());
  field(name).replaceChildren(
    field(name).options[0],
    ...[...names].map((value) => element("option", { value }, value)),
  );
  field(name).value = chosen;
}

export function onFiltersChanged(action) {
  byId("form").addEventListener("change", ({ target }) => {
    const dates = { period: "dates", from: field("from").value, to: field("to").value };
    if (target.type !== "date")
      action(target === field("period") ? { ...dates, period: target.value } : { [target.name]: target.value });
    else if (target.validity.valid) action(dates); // a year that is half typed is not
  });
}
