// The periods that the usage page offers, as buckets of time in UTC.

const NAME_LENGTHS = { month: 7, day: 10, hour: 13, minute: 16 }; // how much of an ISO time names a bucket
const DAY_MS = 86_400_000;

// Each gives the unit, and the first and the last bucket as so many units from the current one.
const PERIODS = {
  hour: () => ["minute", -59, 0],
  day: () => ["hour", -23, 0],
  month: () => ["day", -29, 0],
  thisMonth: (now) => ["day", 1 - now.getUTCDate(), 0],
  previousMonth: (now) => {
    const days = startOf("day", now, -now.getUTCDate()).getUTCDate();
    return ["day", 1 - now.getUTCDate() - days, -now.getUTCDate()];
  },
  year: () => ["month", -11, 0],
};

// `since` is inclusive and `until` exclusive, as in the gateway's queries. `from` and `to` are the first and the last day.
export function periodOf({ period, from, to }, now) {
  if (period === "dates") return between(from, to);
  const [unit, first, last] = PERIODS[period](now);
  return span(unit, startOf(unit, now, first), startOf(unit, now, last + 1));
}

function between(from, to) {
  if (!from || !to) throw new Error("Choose a first and a last day.");
  if (to < from) throw new Error(`The last day, ${to}, is before the first, ${from}.`);
  const [since, until] = [new Date(from), startOf("day", new Date(to), 1)];
  const days = (until - since) / DAY_MS;
  return span(days <= 2 ? "hour" : days <= 92 ? "day" : "month", since, until);
}

function span(unit, since, until) {
  const buckets = [];
  for (let start = since; start < until; start = startOf(unit, start, 1))
    buckets.push(bucketName(unit, start.toISOString()));
  const cut = (time, to) => new Date(time).toISOString().slice(0, NAME_LENGTHS[to]);
  return {
    unit,
    buckets,
    since: cut(since, "minute"),
    until: cut(until, "minute"),
    from: cut(since, "day"),
    to: cut(until - 1, "day"),
  };
}

export function bucketName(unit, isoTime) {
  return isoTime.slice(0, NAME_LENGTHS[unit]).replace("T", " ") + (unit === "hour" ? ":00" : "");
}

function startOf(unit, now, offset) {
  const parts = [now.getUTCFullYear(), now.getUTCMonth(), now.getUTCDate(), now.getUTCHours(), now.getUTCMinutes()];
  const kept = parts.slice(0, Object.keys(NAME_LENGTHS).indexOf(unit) + 2);
  kept[kept.length - 1] += offset; // Date.UTC carries it over into the larger units
  return new Date(Date.UTC(...kept));
}
