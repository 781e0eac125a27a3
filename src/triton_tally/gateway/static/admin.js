// What an admin can do to keys and accounts.

import { time } from "./amounts.js";
import { call, get } from "./api.js";
import { fetchChanges, showChanges } from "./changes.js";
import { ask, field, menu, tell } from "./dialog.js";
import { button, byId, element, hint } from "./dom.js";
import { setKey } from "./key.js";
import { describeLimits, editedValues, limitFields } from "./limits.js";
import { table } from "./table.js";

const GRACE_SECONDS = { 0: "At once", 3600: "In an hour", 86400: "In a day", 604800: "In a week" };

// `page` is {viewer, account, signal, refresh, fail}: who looks at which account, a signal that ends with their key's
// use, and what to call after a change and after an error. Resolves to a function that draws what was fetched.
export async function fetchAdmin(page, signal) {
  const [{ data: keys }, { data: accounts }, changes] = await Promise.all([
    get("admin/keys", signal), // all, since the author of a change may be of another account
    get("admin/accounts", signal),
    fetchChanges(page.account, signal),
  ]);
  const isChosen = (spender) => !page.account || spender.account === page.account;
  return () => {
    const revokedLast = keys.filter(isChosen).sort((a, b) => (a.status === "revoked") - (b.status === "revoked"));
    byId("keys").replaceChildren(
      table(
        "Keys",
        revokedLast.map((key) => keyRow(page, key)),
        "No keys yet.",
      ),
    );
    byId("accounts").replaceChildren(
      table(
        "Accounts",
        accounts.filter(isChosen).map((each) => accountRow(page, each)),
        "No accounts yet.",
      ),
    );
    showChanges(changes, keys, (before) => fetchChanges(page.account, page.signal, before).catch(page.fail));
    byId("new-key").onclick = () => createKey(page);
  };
}

const nameOf = (key) => (key.name ? `${key.name} (${key.id})` : key.id);

function keyRow(page, key) {
  const notes = [key.admin && "admin", key.id === page.viewer.key && "yours"];
  if (key.status === "active" && key.grace_until > page.viewer.now)
    notes.push(`old secret until ${time(key.grace_until)}`);
  const actions = Object.entries({ Edit: editKey, Rotate: rotateKey, Revoke: revokeKey }).map(([verb, action]) =>
    button(verb, () => action(page, key), { id: `${verb}-${key.id}`, ariaLabel: `${verb} ${nameOf(key)}` }),
  );
  return {
    name: {
      Key: nameOf(key),
      Account: key.account,
      Status: [key.status, ...notes].filter(Boolean).join(", "),
      Limits: describeLimits(key),
    },
    word: { "Last used (UTC)": time(key.last_used) ?? "never" },
    actions: { Actions: key.status === "revoked" ? [] : actions },
  };
}

function accountRow(page, account) {
  const properties = {
    id: `account-${encodeURIComponent(account.account)}`,
    ariaLabel: `Edit the account ${account.account}`,
  };
  return {
    name: { Account: account.account, Limits: describeLimits(account), Prices: priceLines(account).join(" · ") },
    actions: { Actions: [button("Edit", () => editAccount(page, account), properties)] },
  };
}

// As `tally accounts set --prices` takes them.
function priceLines({ prices }) {
  return Object.entries(prices).map(
    ([model, each]) =>
      `${model}:${Object.entries(each)
        .map((entry) => entry.join("="))
        .join(",")}`,
  );
}

function createKey(page) {
  const account = field("Account", { name: "account", required: true, value: page.account });
  account.control.setAttribute("list", "account-names");
  const names = element(
    "datalist",
    { id: "account-names" },
    ...page.viewer.accounts.map((value) => element("option", { value })),
  );
  const admin = element(
    "label",
    { className: "wide" },
    element("input", { type: "checkbox", name: "admin" }),
    "Admin: sees all usage, and manages keys",
  );
  ask("New key", [account, names, field("Label", { name: "name" }), admin, ...limitFields({})], "Create", (fields) =>
    change(page, "POST", "admin/keys", { ...editedValues(fields, {}), admin: fields.admin.checked }),
  );
}

function editKey(page, key) {
  const label = field("Label", { name: "name", defaultValue: key.name, wide: true });
  ask(`Edit ${nameOf(key)}`, [label, ...limitFields(key)], "Save", (fields) =>
    change(page, "PATCH", `admin/keys/${key.id}`, editedValues(fields, key)),
  );
}

function rotateKey(page, key) {
  const content = [
    element("p", {}, "The key gets a new secret. Its id, limits and spending stay."),
    menu("The old secret stops working", { name: "grace", wide: true }, GRACE_SECONDS),
  ];
  ask(`Rotate ${nameOf(key)}`, content, "Rotate", (fields) =>
    change(page, "POST", `admin/keys/${key.id}/rotate`, { grace_seconds: Number(fields.grace.value) }),
  );
}

function revokeKey(page, key) {
  const own = key.id === page.viewer.key ? " It is the key that you are using here." : "";
  const warning = element(
    "p",
    {},
    `This key of ${key.account} stops working at once, and for good. Its records stay.${own}`,
  );
  ask(`Revoke ${nameOf(key)}`, [warning], "Revoke", () => change(page, "DELETE", `admin/keys/${key.id}`));
}

function editAccount(page, account) {
  const before = priceLines(account);
  const properties = {
    name: "prices",
    wide: true,
    rows: 3,
    value: before.join("\n"),
    placeholder: "MODEL:input=0.08,output=0.30",
  };
  const prices = field("Its own prices for a million tokens, a line for each model", properties, element("textarea"));
  ask(`Edit the account ${account.account}`, [...limitFields(account), prices], "Save", (fields) => {
    const after = fields.prices.value
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
    const removed = Object.keys(account.prices)
      .filter((_, i) => !after.includes(before[i]))
      .map((model) => `${model}:none`);
    const edits = [...removed, ...after.filter((line) => !before.includes(line))]; // of a model's two, the later counts
    const values = { ...editedValues(fields, account), prices: edits.length ? edits : undefined };
    return change(page, "PATCH", `admin/accounts/${encodeURIComponent(account.account)}`, values);
  });
}

async function change(page, method, path, values) {
  const response = await call(path, { method, body: JSON.stringify(values), signal: page.signal }).catch((error) => {
    if (error.status !== 401) throw error;
    page.fail(error);
    page.signal.throwIfAborted();
  });
  const answer = await response.json();
  if (answer.key && answer.id === page.viewer.key) setKey(answer.key);
  page.refresh();
  // After the dialog that asked has closed, so that the focus returns to where it was before both.
  setTimeout(() => page.signal.aborted || showOutcome(answer));
}

function showOutcome(answer) {
  const warnings = answer.warnings.map((text) => element("p", { role: "alert" }, text));
  if (!answer.key) return warnings.length && tell("Saved, with a warning", warnings);
  const secret = element("textarea", {
    id: "secret",
    readOnly: true,
    rows: 3,
    value: answer.key,
    onfocus: () => secret.select(),
  });
  const copy = button("Copy", () =>
    navigator.clipboard.writeText(answer.key).then(() => (copy.textContent = "Copied")),
  );
  copy.hidden = !navigator.clipboard; // a page has it only over HTTPS and on localhost
  const content = [field("Secret", { wide: true }, secret), hint("Copy it now: it is shown only once."), ...warnings];
  tell(`The secret of ${nameOf(answer)}`, content, [copy]);
}
