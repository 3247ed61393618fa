// The API client. An HTML report has no server and reads the responses that are embedded in it.

const MAX_CACHED_RESPONSES = 200;
const embeddedResponses = JSON.parse(document.getElementById("responses").textContent);
const responseCache = new Map();

export const isReport = embeddedResponses !== null;

/** Return `query` as a canonical query string: sorted by name and without empty values. */
export function encodeQuery(query) {
  const entries = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return new URLSearchParams(entries.sort(([a], [b]) => (a < b ? -1 : 1))).toString().replaceAll("%2C", ",");
}

/** Return whether `fetchRoute` can serve this request. */
export const isRouteAvailable = (route, query) => !isReport || `${route}?${encodeQuery(query)}` in embeddedResponses;

async function requestJson(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response) throw new Error("The server is not responding. Restart it and open the new URL.");
  if (!response.ok) throw new Error(`The server returned HTTP ${response.status}. See its terminal output.`);
  const content = await response.json();
  if (content.failure) throw new Error(content.failure);
  return content;
}

/** Return the JSON response of `route`. Successful responses are cached, except that of "state". */
export async function fetchRoute(route, query = {}) {
  const key = `${route}?${encodeQuery(query)}`;
  if (isReport) {
    if (!(key in embeddedResponses))
      throw new Error("This report does not contain that page. Open the run with opscope view.");
    return embeddedResponses[key];
  }
  if (route === "state") return requestJson(`api/${key}`);
  if (responseCache.size > MAX_CACHED_RESPONSES) clearResponseCache();
  if (!responseCache.has(key)) responseCache.set(key, requestJson(`api/${key}`));
  return responseCache.get(key).catch((error) => {
    responseCache.delete(key);
    throw error;
  });
}

export const clearResponseCache = () => responseCache.clear();

export const sendDebuggerCommand = (name, text = "") =>
  requestJson(`debug/${name}?${encodeQuery({ text })}`, { method: "POST" });
