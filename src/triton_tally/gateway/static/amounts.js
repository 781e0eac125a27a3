// The sums and the wording of what the usage routes return.

const BUDGET_PERIODS = { day: "today", month: "this month", total: "in all" };

export const count = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 }).format;
export const money = new Intl.NumberFormat(undefined, {
  maximumSignificantDigits: 4,
  maximumFractionDigits: 2,
  roundingPriority: "morePrecision", // so that a small cost is not shown as 0
}).format;
export const time = (iso) => iso?.slice(0, 19).replace("T", " ");
export const named = (value) => value || "(none)";

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const totalOf = (rows, name) => sum(rows.map((row) => Number(row[name] ?? 0)));
export const tokensOf = (rows) => totalOf(rows, "prompt_tokens") + totalOf(rows, "completion_tokens");
export const isPriced = (rows) => rows.some((row) => row.cost !== undefined);

export function amounts(rows) {
  const ifAny = (name) => (totalOf(rows, name) ? count(totalOf(rows, name)) : undefined);
  return {
    Requests: count(totalOf(rows, "requests")),
    Prompt: count(totalOf(rows, "prompt_tokens")),
    Cached: count(totalOf(rows, "cached_tokens")),
    "Image tokens": ifAny("image_tokens"),
    Completion: count(totalOf(rows, "completion_tokens")),
    Reasoning: count(totalOf(rows, "reasoning_tokens")),
    Cost: isPriced(rows) ? money(totalOf(rows, "cost")) : undefined,
    "Unpriced tokens": ifAny("unpriced_tokens"),
  };
}

// A key or an account may have a budget in tokens, one in money, both or neither.
export function budgetsOf({ budget_tokens, spent_tokens, budget_cost, spent_cost, budget_period }) {
  const budget = (spent, max, words) => ({ spent, max, text: `${words} ${BUDGET_PERIODS[budget_period]}` });
  return [
    budget_tokens !== null &&
      budget(spent_tokens, budget_tokens, `${count(spent_tokens)} of ${count(budget_tokens)} tokens`),
    budget_cost !== null &&
      budget(Number(spent_cost), Number(budget_cost), `Cost ${money(spent_cost)} of ${money(budget_cost)}`),
  ].filter(Boolean);
}
