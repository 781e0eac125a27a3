// Draws a period's totals and charts, and the budgets.

import { amounts, budgetsOf, count, isPriced, money, named, time, tokensOf, totalOf } from "./amounts.js";
import { chart, legend } from "./chart.js";
import { byId, element, figures, hint } from "./dom.js";
import { bucketName } from "./periods.js";
import { table } from "./table.js";

const MAX_SERIES = 8; // the style sheet has as many colours

export function showReport(rows, period, { account, model, split }) {
  const range = `${time(period.since)} to ${time(period.until)} UTC`;
  byId("shown").textContent = [account || "All accounts", model, range].filter(Boolean).join(" · ");
  byId("total").replaceChildren(...figures(amounts(rows)));
  byId("empty").hidden = rows.length > 0;
  byId("charts").parentElement.hidden = !rows.length;
  showCharts(rows, period, split);
  const totals = largestFirst(rows, (row) => JSON.stringify([row.account, row.model])).map(([, members]) => ({
    name: { Account: named(members[0].account), Model: members[0].model },
    number: amounts(members),
  }));
  byId("totals").replaceChildren(table("Totals", totals, "No requests in this period."));
}

export function showBudgets(spenders) {
  const items = spenders.map((spender) => {
    const whose = spender.key ? `${spender.name} ${spender.key}`.trim() : "all its keys";
    const meters = budgetsOf(spender).flatMap(({ spent, max, text }) => {
      const top = max || 1; // a budget of 0 is all spent
      const levels = { max: top, value: max ? spent : top, low: 0.75 * top, high: 0.9 * top, optimum: 0 };
      return [element("meter", { ...levels, ariaLabel: `${spender.account}, ${whose}` }), hint(text)];
    });
    return element(
      "li",
      {},
      element("p", {}, spender.account, " ", element("span", { className: "hint" }, whose)),
      ...meters,
    );
  });
  byId("budgets").replaceChildren(items.length ? element("ul", {}, ...items) : hint("No key or account has a budget."));
}

// The rows in groups, those with the most tokens first.
function largestFirst(rows, nameOf) {
  return [...Map.groupBy(rows, nameOf)].sort(([, a], [, b]) => tokensOf(b) - tokensOf(a));
}

function showCharts(rows, { unit, buckets }, split) {
  const groups = largestFirst(rows, (row) => named(row[split]));
  if (groups.length > MAX_SERIES) {
    const rest = groups.splice(MAX_SERIES - 1);
    groups.push([`${rest.length} others`, rest.flatMap(([, members]) => members)]);
  }
  const series = groups.map(([name]) => name);
  const byBucket = groups.map(([, members]) => Map.groupBy(members, (row) => bucketName(unit, row[unit])));
  const bars = (measure) =>
    buckets.map((name) => ({ name, values: byBucket.map((each) => measure(each.get(name) ?? [])) }));
  const charts = [chart(`Tokens by ${unit}`, series, bars(tokensOf), count)];
  if (isPriced(rows))
    charts.push(
      chart(
        `Cost by ${unit}`,
        series,
        bars((members) => totalOf(members, "cost")),
        money,
      ),
    );
  byId("charts").replaceChildren(...charts);
  byId("legend").replaceChildren(...legend(series));
}
