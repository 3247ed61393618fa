// The module tree and the operator table.
import { fetchRoute } from "opscope/api.js";
import { createRankSelect, renderNonFiniteBadge, renderOperatorLink } from "opscope/components.js";
import { createCard, createElement, createSelect, joinClassNames } from "opscope/dom.js";
import { formatCount, formatDtypeAndShape, formatInteger, formatNumber, formatSourceLocation } from "opscope/format.js";
import { buildUpdatedUrl, replaceQuery } from "opscope/router.js";

const PHASES = ["setup", "forward", "backward", "optimizer"];
const DEBOUNCE_MS = 200;

/** Render `modules` as a tree. The children of a collapsed node are created when it is expanded. */
function renderModuleTree(modules, selectedPath = "") {
  const getParentPath = (module) => module.path.split(".").slice(0, -1).join(".");
  const children = Map.groupBy(
    modules.filter((module) => module.path),
    getParentPath,
  );
  const renderTreeNode = (module, depth) => {
    const { path } = module;
    const label = [
      createElement(
        "a",
        { href: buildUpdatedUrl({ module: path, from: null }), title: path },
        path.split(".").pop() || "All modules",
      ),
      module.nan + module.inf > 0 && createElement("span.badge.non-finite", {}, module.nan ? "NaN" : "Inf"),
      createElement(
        "small",
        { title: module.error ? "largest error · operators" : "operators" },
        module.error ? `error ${formatNumber(module.error, 2)} · ` : "",
        formatInteger(module.count),
      ),
    ];
    const attributes = { class: joinClassNames({ selected: path === selectedPath }) };
    if (!children.has(path)) return createElement("div.leaf", attributes, label);
    const childContainer = createElement("div.children");
    const populateChildren = () =>
      childContainer.childElementCount ||
      childContainer.append(...children.get(path).map((child) => renderTreeNode(child, depth + 1)));
    const open = depth < 2 || `${selectedPath}.`.startsWith(`${path}.`);
    if (open) populateChildren();
    return createElement(
      "details",
      { open, ontoggle: populateChildren },
      createElement("summary", attributes, label),
      childContainer,
    );
  };
  return modules.length
    ? renderTreeNode(
        modules.find((module) => !module.path),
        0,
      )
    : createElement("p.muted", {}, "No modules");
}

function renderFilters(query, ranks) {
  const createQuerySetter = (name) => (value) => replaceQuery({ [name]: value, from: null });
  let timer;
  const createDebouncedHandler = (name) => (event) => {
    clearTimeout(timer);
    timer = setTimeout(createQuerySetter(name), DEBOUNCE_MS, event.target.value);
  };
  const createCheckbox = (name, label) => {
    const onchange = (event) => createQuerySetter(name)(event.target.checked ? 1 : null);
    return createElement(
      "label",
      {},
      createElement("input", { type: "checkbox", checked: !!query[name], "data-focus-key": name, onchange }),
      label,
    );
  };
  const searchInput = createElement("input.search", {
    id: "search",
    type: "search",
    value: query.q,
    "data-focus-key": "q",
    "aria-label": "Search",
    oninput: createDebouncedHandler("q"),
    placeholder: "Search type, module, node, source or id  ( / )",
  });
  const stepInput = createElement("input.narrow", {
    type: "number",
    min: 0,
    value: query.step,
    placeholder: "all",
    "data-focus-key": "step",
    oninput: createDebouncedHandler("step"),
  });
  const phases = [["", "All phases"], ...PHASES.map((phase) => [phase, phase])];
  return createElement(
    "div.toolbar",
    {},
    searchInput,
    createElement("label", {}, "Step", stepInput),
    createSelect("Phase", phases, query.phase, createQuerySetter("phase")),
    createRankSelect(ranks, query.rank, createQuerySetter("rank")),
    createCheckbox("flawed", "Only NaN or Inf"),
    createCheckbox("views", "Views"),
  );
}

function renderOperatorTable(rows, query, hasErrors, culprit) {
  const renderSortableHeading = (key, title, isMeasure = false) => {
    const isCurrent = (query.sort ?? "id") === key;
    const descending = (isCurrent ? !query.descending : isMeasure) ? 1 : null;
    return createElement(
      ["id", "step", "largest", "error"].includes(key) ? "th.number" : "th",
      { "aria-sort": isCurrent ? (query.descending ? "descending" : "ascending") : null },
      createElement(
        "a",
        { href: buildUpdatedUrl({ sort: key, descending, from: null }) },
        title,
        isCurrent && (query.descending ? " ↓" : " ↑"),
      ),
    );
  };
  const isCulprit = (op) => culprit && !culprit.side && op.id === culprit.id && op.rank === culprit.rank;
  const renderRow = (op) =>
    createElement(
      "tr",
      { class: joinClassNames({ culprit: isCulprit(op) }) },
      createElement("td.number.muted", {}, op.id),
      createElement("td.number", {}, op.step),
      createElement("td", {}, op.phase),
      createElement("td.truncate", { title: op.name }, renderOperatorLink(op)),
      createElement(
        "td.truncate",
        { title: op.module || op.name },
        op.module || createElement("span.muted", {}, op.phase === "backward" ? "" : op.name),
      ),
      createElement("td.muted.truncate", { title: op.source }, formatSourceLocation(op)),
      createElement("td.mono.truncate", {}, formatDtypeAndShape(op)),
      createElement("td.number", {}, formatNumber(op.largest, 3)),
      hasErrors && createElement("td.number", {}, formatNumber(op.error, 3)),
      createElement(
        "td.nowrap",
        {},
        renderNonFiniteBadge(op) ?? (op.flaws === 0 && createElement("span.success", { title: "finite" }, "✓")),
      ),
    );
  const headings = [
    renderSortableHeading("id", "id"),
    renderSortableHeading("step", "step"),
    renderSortableHeading("phase", "phase"),
    renderSortableHeading("type", "type"),
    renderSortableHeading("module", "module"),
    renderSortableHeading("file", "source"),
    createElement("th", {}, "output"),
    renderSortableHeading("largest", "max magnitude", true),
    hasErrors && renderSortableHeading("error", "error", true),
    renderSortableHeading("flaws", "NaN/Inf", true),
  ];
  return createElement(
    "table",
    { id: "operators" },
    createElement("thead", {}, createElement("tr", {}, headings)),
    createElement("tbody", {}, rows.map(renderRow)),
  );
}

function moveFocus(offset) {
  const links = [...document.querySelectorAll("#operators tbody a")];
  links[Math.max(0, Math.min(links.indexOf(document.activeElement) + offset, links.length - 1))]?.focus();
}

export async function renderOperatorsView(urlQuery, state) {
  const { culprit } = await fetchRoute("answer");
  const query = { rank: culprit && !culprit.side ? culprit.rank : null, ...urlQuery };
  const { q, step, phase, rank, flawed: onlyNonFinite, views } = query;
  const [{ rows, total, from: startIndex, page: pageSize }, { modules }] = await Promise.all([
    fetchRoute("operators", query),
    fetchRoute("modules", { q, step, phase, rank, flawed: onlyNonFinite, views }),
  ]);
  const rangeText =
    rows.length > 0 &&
    rows.length < total &&
    `${formatInteger(startIndex + 1)}–${formatInteger(startIndex + rows.length)} of `;
  const table = renderOperatorTable(rows, query, !!state.reference, culprit);
  const movePage = (offset) =>
    startIndex + offset >= -pageSize + 1 &&
    startIndex + offset < total &&
    replaceQuery({ from: Math.max(startIndex + offset, 0) || null });
  const pagination = createElement(
    "div.toolbar",
    {},
    createElement("span.muted", { id: "total" }, rangeText, formatCount(total, "operator")),
    total > pageSize && [
      createElement(
        "button.align-end",
        { disabled: !startIndex, "data-focus-key": "previous", onclick: () => movePage(-pageSize) },
        "← Previous",
      ),
      createElement(
        "button",
        { disabled: startIndex + pageSize >= total, "data-focus-key": "next", onclick: () => movePage(pageSize) },
        "Next →",
      ),
    ],
  );
  return {
    title: "Operators",
    content: [
      renderFilters(query, state.ranks),
      createElement(
        "div.operator-browser",
        {},
        createElement("section.tree", {}, renderModuleTree(modules, query.module)),
        createCard("", pagination, table),
      ),
    ],
    shortcuts: {
      j: () => moveFocus(1),
      k: () => moveFocus(-1),
      "[": () => movePage(-pageSize),
      "]": () => movePage(pageSize),
    },
  };
}
