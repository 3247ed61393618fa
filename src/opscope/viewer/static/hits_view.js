// The table of watchpoint hits.
import { fetchRoute } from "opscope/api.js";
import { renderItemLink } from "opscope/components.js";
import { createCard, createElement } from "opscope/dom.js";
import { formatInteger, formatNumber, formatSourceLocation } from "opscope/format.js";

function renderHitRow(hit, hasRanks) {
  const [view, id] = hit.op === null ? ["tensor", hit.tensor] : ["operator", hit.op];
  const subject = renderItemLink(view, { id, rank: hit.rank }, hit.subject);
  const measured = Object.entries(hit.measured)
    .map(([name, value]) => `${name} is ${formatNumber(value)}`)
    .join(", ");
  return createElement(
    "tr",
    {},
    createElement("td.mono.wrap.wide", {}, hit.rule),
    hasRanks && createElement("td.number", {}, hit.rank),
    createElement("td.number", {}, hit.step, hit.last_step > hit.step && `–${hit.last_step}`),
    createElement("td.number", {}, formatInteger(hit.count)),
    createElement("td.wrap.wide", {}, subject),
    createElement("td.truncate", {}, hit.module),
    createElement("td.muted.truncate", { title: hit.source }, formatSourceLocation(hit)),
    createElement("td.wrap", {}, [measured, hit.detail].filter(Boolean).join(". ")),
  );
}

export async function renderHitsView(_, state) {
  const { hits, total } = await fetchRoute("hits");
  const hasRanks = state.ranks.length > 1;
  const titles = ["rule", hasRanks && "rank", "steps", "count", "target", "module", "source", "measured"].filter(
    Boolean,
  );
  const renderHeading = (title) =>
    createElement(["rank", "steps", "count"].includes(title) ? "th.number" : "th", {}, title);
  const rows = hits.map((hit) => renderHitRow(hit, hasRanks));
  const table = createElement(
    "table",
    { id: "hits" },
    createElement("thead", {}, createElement("tr", {}, titles.map(renderHeading))),
    createElement("tbody", {}, rows),
  );
  const caption = total > hits.length && `The first ${formatInteger(hits.length)} of ${formatInteger(total)}`;
  const emptyMessage = createElement(
    "p.muted",
    {},
    "No watchpoint hits. To add a watchpoint, record with ",
    createElement("code", {}, "--watch 'max > 1e4 in blocks.*'"),
    ".",
  );
  return { title: "Hits", content: [createCard(caption, hits.length ? table : emptyMessage)] };
}
