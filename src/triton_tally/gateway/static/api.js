// Calls to the gateway, and the key that they carry. Paths are relative, so a proxy may add a prefix.

import { byId } from "./dom.js";

const STORED_KEY = "tally-api-key";
const keyForm = byId("key");
const keyField = keyForm.elements.key;

// The tab keeps the key, so that it is typed once for both pages.
keyField.value = sessionStorage.getItem(STORED_KEY) ?? "";
keyField.addEventListener("input", () => sessionStorage.setItem(STORED_KEY, keyField.value));
keyForm.hidden = !keyField.value;

export function onKeySubmitted(action) {
  keyForm.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

// Resolves to a response with status 200, or rejects with a sentence for the user.
export async function call(path, options = {}) {
  const key = keyField.value.trim();
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`; // headers are bytes
  const response = await fetch(path, { ...options, headers }).catch(
    explain("The server cannot be reached. Check that it is running, and try again."),
  );
  if (response.ok) return response;
  if (response.status === 401) {
    keyForm.hidden = false;
    keyField.focus();
    throw new Error(key ? "The server does not accept this API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function get(path, signal) {
  return (await call(path, { signal })).json();
}

// The chunks of a stream of server-sent events.
export async function* stream(path, request, signal) {
  const cut = "The connection to the server broke before the answer ended.";
  const response = await call(path, { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { done, value } = await reader.read().catch(explain(cut));
    if (done) throw new Error(cut);
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

// Browsers word a network failure in their own ways, such as "Failed to fetch".
function explain(sentence) {
  return (error) => {
    throw error.name === "AbortError" ? error : new Error(sentence);
  };
}
