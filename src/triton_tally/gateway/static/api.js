// The gateway's own API. Paths are relative, so the page also works behind a proxy that adds a prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export async function modelName(key) {
  return (await (await call("models", key)).json()).data[0].id;
}

export async function* chunks(path, request, key, signal) {
  const body = JSON.stringify({ ...request, model: "ensemble", stream: true, stream_options: { include_usage: true } });
  const response = await call(path, key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The connection closed before the answer ended.");
}

// One form for the tokens of chat and of completions: {token, logprob, bytes, alternatives: [[token, logprob]]}.
export function tokensOf({ logprobs }) {
  if (!logprobs) return [];
  if (logprobs.content) {
    return logprobs.content.map((entry) => ({
      ...entry,
      alternatives: entry.top_logprobs.map((other) => [other.token, other.logprob]),
    }));
  }
  return logprobs.tokens.map((token, i) => ({
    token,
    logprob: logprobs.token_logprobs[i],
    bytes: bytesOf(token),
    alternatives: Object.entries(logprobs.top_logprobs[i] ?? {}).sort((a, b) => b[1] - a[1]),
  }));
}

// Completions carry no bytes, but spell those that are only part of a character as \xNN.
function bytesOf(token) {
  const encoder = new TextEncoder();
  const parts = token.split(/\\x([89a-f][0-9a-f])/i);
  return parts.flatMap((part, i) => (i % 2 ? [parseInt(part, 16)] : [...encoder.encode(part)]));
}
