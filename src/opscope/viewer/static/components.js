// Components that several views share: links, NaN and Inf badges, source lines, commands and tables.
import { isRouteAvailable } from "opscope/api.js";
import { createElement, createSelect, joinClassNames } from "opscope/dom.js";
import { formatDtypeAndShape, formatInteger, formatNumber, formatSourceLocation } from "opscope/format.js";
import { buildUrl, getIdentity } from "opscope/router.js";

/** Return the URL of `item` in `view`, or null if that page is unavailable. */
export const getItemUrl = (view, item) =>
  item.id !== null && isRouteAvailable(view, getIdentity(item)) ? buildUrl(view, getIdentity(item)) : null;

export function renderItemLink(view, item, ...content) {
  const href = getItemUrl(view, item);
  return createElement(href ? "a" : "span", { href }, content);
}

/** Return the culprit's noun and URL. A weight or an input has no operator, so its tensor is the target. */
export function getCulpritTarget({ culprit, tensors }) {
  if (!culprit) return null;
  if (culprit.id !== null) return { noun: "operator", url: getItemUrl("operator", culprit) };
  return tensors.length ? { noun: "tensor", url: getItemUrl("tensor", tensors.at(-1)) } : null;
}

export const createRankSelect = (ranks, selectedRank, onchange) =>
  ranks.length > 1 &&
  createSelect(
    "Rank",
    ranks.map((rank) => [rank, `Rank ${rank}`]),
    selectedRank,
    onchange,
  );

export const renderOperatorLink = (op) =>
  renderItemLink("operator", op, op.id === null && op.name ? `${op.type} ${op.name}` : op.type);

/** Return a badge with the NaN and Inf counts, or null if all are zero. */
export function renderNonFiniteBadge({ nan, inf, pos_inf, neg_inf }) {
  const counts = [
    [nan, "NaN"],
    [inf, "Inf"],
    [pos_inf, "+Inf"],
    [neg_inf, "−Inf"],
  ].filter(([count]) => count);
  return counts.length
    ? createElement(
        "span.badge.non-finite",
        {},
        counts.map(([count, label]) => `${formatInteger(count)} ${label}`).join(", "),
      )
    : null;
}

function renderSourceText({ line, source }) {
  const tokens = source.map(([kind, text]) => createElement("span", { class: kind[0] }, text));
  return tokens.length > 0 && createElement("pre.source", {}, createElement("span.number", {}, line), tokens);
}

export function renderSourceLine(op) {
  if (!op.file) return null;
  return createElement(
    "div",
    {},
    createElement("p.mono.wrap", {}, `${op.file}:${op.line}`),
    renderSourceText(op),
    op.caller && createElement("p.mono.wrap.muted", {}, `called from ${op.caller.file}:${op.caller.line}`),
    op.caller && renderSourceText(op.caller),
  );
}

export function renderReplayCommand(command) {
  if (!command) return null;
  const codeElement = createElement("code", {}, command);
  // The Clipboard API needs a secure context. Without it, the user can copy the selected text.
  const copyCommand = (event) => {
    getSelection().selectAllChildren(codeElement);
    navigator.clipboard?.writeText(command).then(
      () => (event.target.textContent = "Copied"),
      () => {},
    );
  };
  return createElement(
    "div.toolbar.command",
    {},
    createElement("span.muted", {}, "Replay"),
    codeElement,
    createElement("button", { onclick: copyCommand }, "Copy"),
  );
}

/** Format the statistic `name`. A redacted report contains only bounds on the minimum and maximum. */
function formatStatistic(stats, name) {
  const text = formatNumber(stats?.[name]);
  return text && stats.is_bound ? `${name === "min" ? "≥" : "≤"} ${text}` : text;
}

export function renderTensorTable(tensors) {
  const hasErrors = tensors.some((tensor) => tensor.error !== null && tensor.error !== undefined);
  const statisticNames = ["min", "max", "mean", "std"];
  const renderDescription = (tensor) => [
    renderItemLink("tensor", tensor, createElement("span.mono", {}, formatDtypeAndShape(tensor))),
    " ",
    tensor.name && createElement("span.muted.wrap", {}, `${tensor.name} `),
    tensor.note && createElement("span.muted", {}, `(${tensor.note}) `),
    tensor.stats?.is_withheld && createElement("span.muted", {}, "(withheld) "),
    tensor.stats ? renderNonFiniteBadge(tensor.stats) : !tensor.note && createElement("span.muted", {}, "(not read)"),
  ];
  const renderRow = (tensor) =>
    createElement(
      "tr",
      {},
      createElement("td.muted.truncate", {}, tensor.title),
      createElement("td", {}, renderDescription(tensor)),
      statisticNames.map((name) => createElement("td.number", {}, formatStatistic(tensor.stats, name))),
      hasErrors && createElement("td.number", {}, formatNumber(tensor.error, 3)),
    );
  const titles = [...statisticNames, ...(hasErrors ? ["error"] : [])].map((name) =>
    createElement("th.number", {}, name),
  );
  return createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, createElement("th"), createElement("th"), titles)),
    createElement("tbody", {}, tensors.map(renderRow)),
  );
}

/** Render a propagation path or a list of culprits, with `currentOp` highlighted. */
export function renderOperatorList(ops, currentOp, asBadge = true) {
  const hasDistinctValues = (key) => new Set(ops.filter((op) => !op.skipped).map((op) => op[key])).size > 1;
  const varyingKeys = ["rank", "step"].filter(hasDistinctValues);
  const formatLocation = (op) =>
    [...varyingKeys.map((key) => `${key} ${op[key]}`), op.module, op.phase !== "forward" && op.phase]
      .filter(Boolean)
      .join(" · ");
  const renderSkippedRow = (op) =>
    createElement("tr", {}, createElement("td.muted", { colspan: 4 }, `… ${formatInteger(op.skipped)} more`));
  const renderRow = (op) =>
    createElement(
      "tr",
      { class: joinClassNames({ selected: op.id === currentOp?.id && op.rank === currentOp?.rank }) },
      createElement("td.truncate", { title: op.type }, renderOperatorLink(op)),
      createElement("td.truncate", { title: formatLocation(op) }, formatLocation(op)),
      createElement("td.muted.truncate", {}, formatSourceLocation(op)),
      createElement("td", {}, op.remark && createElement(asBadge ? "span.badge.non-finite" : "span", {}, op.remark)),
    );
  return createElement(
    "table",
    {},
    createElement(
      "tbody",
      {},
      ops.map((op) => (op.skipped ? renderSkippedRow(op) : renderRow(op))),
    ),
  );
}
