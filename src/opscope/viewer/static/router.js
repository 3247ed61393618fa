// The view state is stored in the URL fragment, such as `#/operator?id=12&rank=0`, so that a link restores it.
import { encodeQuery } from "opscope/api.js";

/** Return the view name and the query parameters in the current URL fragment. */
export function parseLocation() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  return { view: path || "answer", query: Object.fromEntries(new URLSearchParams(query)) };
}

export const buildUrl = (view, query = {}) => `#/${view}?${encodeQuery(query)}`.replace(/\?$/, "");

/** Return the current URL with the query parameters in `changes` replaced. */
export const buildUpdatedUrl = (changes) => buildUrl(parseLocation().view, { ...parseLocation().query, ...changes });

export function navigate(url) {
  location.hash = url;
}

/** Apply `changes` to the query parameters without adding a history entry. */
export const replaceQuery = (changes) => location.replace(buildUpdatedUrl(changes));

/** Return the fields that identify an operator or a tensor. */
export const getIdentity = ({ id, rank, side }) => ({ id, rank, side });
