// The usage page. The gateway decides which accounts a key may see.

import { call, get, onKeySubmitted } from "./api.js";
import { chart, legend, sum } from "./chart.js";
import { byId, element, figures } from "./dom.js";
import { bucketName, periodOf } from "./periods.js";

const MAX_SERIES = 8; // the style sheet has as many colours
const RECENT_REQUESTS = 50;
const BUDGET_PERIODS = { day: "today", month: "this month", total: "in all" };

const fields = byId("form").elements;
let loading = null;

const count = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 }).format;
const money = new Intl.NumberFormat(undefined, {
  maximumSignificantDigits: 4,
  maximumFractionDigits: 2,
  roundingPriority: "morePrecision", // so that a small cost is not shown as 0
}).format;

const totalOf = (rows, name) => sum(rows.map((row) => Number(row[name] ?? 0)));
const tokensOf = (rows) => totalOf(rows, "prompt_tokens") + totalOf(rows, "completion_tokens");
const isPriced = (rows) => rows.some((row) => row.cost !== undefined);
const named = (value) => value || "(none)";

async function refresh() {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const period = periodOf(fields.period.value);
  byId("report").ariaBusy = "true";
  try {
    const paths = [totalsPath(period, "json"), "usage/budgets", `usage/requests?limit=${RECENT_REQUESTS}`];
    const [rows, budgets, requests] = await Promise.all(paths.map((path) => get(path, signal)));
    byId("total").replaceChildren(...figures(amounts(rows)));
    showCharts(rows, period);
    showTotals(rows);
    showBudgets(budgets);
    showRequests(requests);
    finish(null);
  } catch (error) {
    if (!signal.aborted) finish(error);
  }
}

function finish(error) {
  byId("error").textContent = error?.message ?? "";
  byId("report").hidden = Boolean(error); // what it shows is of another period, or of another key
  byId("report").ariaBusy = "false";
}

function totalsPath({ since, until, unit }, format) {
  return `usage/totals?${new URLSearchParams({ since, until, by: `${unit},account,model`, format })}`;
}

// The rows in groups, those with the most tokens first.
function largestFirst(rows, nameOf) {
  return [...Map.groupBy(rows, nameOf)].sort(([, a], [, b]) => tokensOf(b) - tokensOf(a));
}

function amounts(rows) {
  const unpriced = totalOf(rows, "unpriced_tokens");
  return {
    Requests: count(totalOf(rows, "requests")),
    Prompt: count(totalOf(rows, "prompt_tokens")),
    Cached: count(totalOf(rows, "cached_tokens")),
    Completion: count(totalOf(rows, "completion_tokens")),
    Reasoning: count(totalOf(rows, "reasoning_tokens")),
    Cost: isPriced(rows) ? money(totalOf(rows, "cost")) : undefined,
    "Unpriced tokens": unpriced ? count(unpriced) : undefined,
  };
}

function showCharts(rows, { unit, buckets }) {
  const groups = largestFirst(rows, (row) => named(row[fields.split.value]));
  if (groups.length > MAX_SERIES) {
    const rest = groups.splice(MAX_SERIES - 1);
    groups.push([`${rest.length} others`, rest.flatMap(([, members]) => members)]);
  }
  const series = groups.map(([name]) => name);
  const byBucket = groups.map(([, members]) => Map.groupBy(members, (row) => bucketName(unit, row[unit])));
  const bars = (measure) =>
    buckets.map((name) => ({ name, values: byBucket.map((each) => measure(each.get(name) ?? [])) }));
  const charts = [chart(`Tokens by ${unit}`, series, bars(tokensOf), count)];
  if (isPriced(rows)) charts.push(chart(`Cost by ${unit}`, series, bars((members) => totalOf(members, "cost")), money));
  byId("charts").replaceChildren(...charts);
  byId("legend").replaceChildren(...legend(series));
}

function showTotals(rows) {
  const groups = largestFirst(rows, (row) => JSON.stringify([row.account, row.model]));
  const records = groups.map(([, members]) => [
    { Account: named(members[0].account), Model: members[0].model },
    amounts(members),
  ]);
  fill("totals", "By account and model", records.length && table(records), "No requests in this period.");
}

function showBudgets(budgets) {
  const items = budgets.map(({ account, key, spent_tokens: spent, budget_tokens: max, budget_period: period }) =>
    element(
      "li",
      {},
      element("p", {}, account, " ", element("span", { className: "hint" }, key)),
      element("meter", { max, value: spent, low: 0.75 * max, high: 0.9 * max, optimum: 0, ariaLabel: key }),
      element("p", { className: "hint" }, `${count(spent)} of ${count(max)} tokens ${BUDGET_PERIODS[period]}`),
    ),
  );
  fill("budgets", "Budgets", items.length && element("ul", {}, ...items), "No key has a budget.");
}

function showRequests(requests) {
  const records = requests.map((request) => [
    {
      "Time (UTC)": request.time.slice(0, 19).replace("T", " "),
      Account: named(request.account),
      User: request.user,
      Model: request.adapter ? `${request.model} + ${request.adapter}` : request.model,
      Outcome: request.outcome,
      "Request id": request.request_id,
    },
    { ...amounts([request]), Requests: undefined, ms: request.total_ms === null ? undefined : count(request.total_ms) },
  ]);
  fill("requests", "Recent requests", records.length && table(records), "No requests yet.");
}

function fill(id, title, content, otherwise) {
  byId(id).replaceChildren(element("h2", {}, title), content || element("p", { className: "hint" }, otherwise));
}

// A record is two objects, of its words and of its numbers, by column. A column with no values is left out.
function table(records) {
  const columns = ["words", "number"].flatMap((className, part) =>
    Object.keys(records[0][part])
      .filter((name) => records.some((record) => record[part][name]))
      .map((name) => ({ name, part, className })),
  );
  const cell = (tag, className, text) => element(tag, { className, title: text }, text);
  const head = columns.map(({ name, className }) => cell("th", className, name));
  const row = (record) => columns.map(({ name, part, className }) => cell("td", className, record[part][name] ?? ""));
  const body = element("tbody", {}, ...records.map((record) => element("tr", {}, ...row(record))));
  const whole = element("table", {}, element("thead", {}, element("tr", {}, ...head)), body);
  return element("div", { className: "scroller", tabIndex: 0 }, whole);
}

// A plain link could not carry the key.
async function download() {
  const period = periodOf(fields.period.value);
  try {
    const href = URL.createObjectURL(await (await call(totalsPath(period, "csv"))).blob());
    element("a", { href, download: `tally-usage-${period.since.slice(0, 10)}.csv` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    finish(error);
  }
}

byId("form").addEventListener("change", refresh);
byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});
byId("download").addEventListener("click", download);
onKeySubmitted(refresh);

refresh();
