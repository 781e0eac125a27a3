// The periods that the usage page offers, as buckets of time in UTC.

const NAME_LENGTHS = { month: 7, day: 10, hour: 13, minute: 16 }; // how much of an ISO time names a bucket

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

// `since` is inclusive and `until` exclusive, as in the gateway's queries.
export function periodOf(name, now = new Date()) {
  const [unit, first, last] = PERIODS[name](now);
  const edge = (offset) => startOf(unit, now, offset).toISOString().slice(0, NAME_LENGTHS.minute);
  const buckets = Array.from({ length: last - first + 1 }, (_, i) => bucketName(unit, edge(first + i)));
  return { unit, buckets, since: edge(first), until: edge(last + 1) };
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
