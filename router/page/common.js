// What the other scripts share. All text enters the page as text nodes, never as markup.

const ROLES = ["encode", "prefill", "worker", "decode"];
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function seconds(value) {
  return value < 1 ? `${Number((value * 1000).toPrecision(3))} ms` : `${Number(value.toPrecision(3))} s`;
}

// The key lasts as long as the tab. Paths are relative, so that the page also works behind a proxy's prefix.
async function call(path, { headers, ...options } = {}) {
  const key = sessionStorage.getItem("key");
  const bytes = key && Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  const authorized = { ...options, headers: { ...headers, ...(key && { Authorization: `Bearer ${bytes}` }) } };
  const response = await fetch(path, authorized).catch(() => Promise.reject(new Error("The router does not answer")));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

function postJson(path, body, signal) {
  return call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });
}

function showError(text) {
  byId("error").textContent = text;
  if (text) byId("error").scrollIntoView({ block: "nearest" });
}
