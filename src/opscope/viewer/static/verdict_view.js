// The start page: the verdict, the culprit with its source line, and a plot over all operators.
import { fetchRoute, isReport } from "opscope/api.js";
import {
  OVERLAY_AXIS,
  buildAnnotation,
  buildIntegerAxis,
  buildLogAxis,
  buildNonFiniteOverlay,
  buildVerticalLine,
  createChart,
  getThemeColor,
} from "opscope/charts.js";
import {
  createRankSelect,
  getCulpritTarget,
  getItemUrl,
  renderOperatorLink,
  renderOperatorList,
  renderReplayCommand,
  renderSourceLine,
  renderTensorTable,
} from "opscope/components.js";
import { createCard, createDefinitionList, createElement, renderDeferred } from "opscope/dom.js";
import { buildUrl, navigate, replaceQuery } from "opscope/router.js";

const LEAD_ROW_TITLES = ["Cause", "Reason"];
const PLOT_HEIGHT = 230;
const STATUS_ICONS = {
  finding: { selector: "span.danger", text: "✕ " },
  inconclusive: { selector: "span.muted", text: "? " },
  "no-finding": { selector: "span.success", text: "✓ " },
};

/** Return the lines and labels that mark the step boundaries and the culprit. */
function buildPlotMarkers(steps, culprit, midpoint) {
  const shapes = steps.slice(1).map(([, op]) => buildVerticalLine(op, "border", "dot"));
  const labeledSteps = steps.length > 1 ? steps : [];
  const annotations = labeledSteps.map(([step, op]) =>
    buildAnnotation(op, `step ${step}`, "muted", { xanchor: "left" }),
  );
  if (culprit !== null) {
    const labelLayout = { y: 0, xanchor: culprit > midpoint ? "right" : "left", bgcolor: getThemeColor("surface") };
    shapes.push(buildVerticalLine(culprit, "danger", "solid", 2));
    annotations.push(buildAnnotation(culprit, "<b>culprit</b>", "danger", labelLayout));
  }
  return { shapes, annotations };
}

/** Plot `measure` against the operator id. A click opens the operator. */
function renderProfilePlot({ measure, ops, sizes: magnitudes, flawed: nonFiniteIds, steps, culprit, rank }) {
  if (!ops.length) return createElement("p.muted", {}, "No data to plot.");
  const firstId = Math.min(ops[0], nonFiniteIds[0] ?? Infinity, culprit ?? Infinity);
  const lastId = Math.max(ops.at(-1), nonFiniteIds.at(-1) ?? 0, culprit ?? 0);
  const margin = (lastId - firstId) / 100 || 1;
  const { heights, axis } = buildLogAxis(magnitudes, measure.includes("error"));
  const valueTrace = {
    x: ops,
    y: heights,
    customdata: magnitudes,
    mode: "lines+markers",
    connectgaps: true,
    showlegend: false,
    line: { color: getThemeColor("series-primary"), width: 0.7 },
    marker: { size: 4 },
    hovertemplate: "operator %{x}: %{customdata:.3g}<extra></extra>",
  };
  const openOperator = ({ points }) => {
    const url = getItemUrl("operator", { id: points[0].x, rank });
    if (url) navigate(url);
  };
  const legend = { orientation: "h", x: 1, xanchor: "right", y: -0.12, yanchor: "top" };
  return createChart({
    label: `The ${measure} of each operator`,
    height: PLOT_HEIGHT,
    events: { click: openOperator },
    traces: [valueTrace, buildNonFiniteOverlay(nonFiniteIds, { showlegend: nonFiniteIds.length > 0 })],
    x: {
      title: "operator",
      ...buildIntegerAxis(firstId, lastId),
      range: [firstId - margin, lastId + margin],
      showgrid: false,
    },
    y: { title: measure, ...axis },
    layout: { ...OVERLAY_AXIS, showlegend: true, legend, ...buildPlotMarkers(steps, culprit, (firstId + lastId) / 2) },
  });
}

async function loadProfilePlot(rank, ranks) {
  const profile = await fetchRoute("profile", { rank });
  const rankSelect =
    !isReport && createRankSelect(ranks, profile.rank, (selectedRank) => replaceQuery({ rank: selectedRank }));
  return [rankSelect, renderProfilePlot(profile)];
}

function renderVerdict(verdict, leadRow) {
  const { kind, title, is_finding: isFinding, is_inconclusive: isInconclusive, culprit } = verdict;
  const target = getCulpritTarget(verdict);
  const status = isFinding ? "finding" : isInconclusive ? "inconclusive" : "no-finding";
  const icon =
    kind && createElement(STATUS_ICONS[status].selector, { "aria-hidden": "true" }, STATUS_ICONS[status].text);
  const button =
    target?.url &&
    createElement(
      "button.primary.align-end",
      { id: "culprit", onclick: () => navigate(target.url) },
      `Open the ${target.noun} →`,
    );
  return createElement(
    "section.verdict.stack",
    { class: kind && status },
    createElement("div.toolbar", {}, createElement("h1", {}, icon, title), button),
    culprit && [
      createElement("p.muted.wrap", {}, culprit.place, culprit.side && " (in the reference)"),
      renderSourceLine(culprit),
    ],
    leadRow && createElement("p.lead.wrap", {}, leadRow[1]),
    verdict.has_summaries && createElement("a", { href: buildUrl("summaries") }, "Open the summaries →"),
  );
}

/** Lay out the tensors, the report rows, the propagation path and the other culprits in two columns. */
function renderDetails({ kind, counterpart, tensors, path, further, replay: command }, rows) {
  const allRows = counterpart ? [["Counterpart", renderOperatorLink(counterpart)], ...rows] : rows;
  const leftCards = [
    tensors?.length > 0 && createCard("Tensors", renderTensorTable(tensors)),
    allRows.length > 0 &&
      createCard("", createElement("div.stack", {}, createDefinitionList(allRows), renderReplayCommand(command))),
  ].filter(Boolean);
  const furtherTitle = kind === "check" ? "Local error against float64" : "Other culprits";
  const rightCards = [
    path?.length > 0 && createCard("Propagation path from the origin", renderOperatorList(path)),
    further?.length > 0 && createCard(furtherTitle, renderOperatorList(further, null, false)),
  ].filter(Boolean);
  if (!rightCards.length && leftCards.length > 1) rightCards.push(leftCards.pop());
  const columns = [leftCards, rightCards].filter((cards) => cards.length);
  return createElement(
    "div.columns",
    {},
    columns.map((cards) => createElement("div.stack", {}, cards)),
  );
}

export async function renderVerdictView(query, state) {
  // Load Plotly while the server is still analyzing a long run.
  const preloadTimer = setTimeout(() => import("opscope/plotly.js"), 100);
  const verdict = await fetchRoute("answer").finally(() => clearTimeout(preloadTimer));
  const leadRow = verdict.rows.find(([name]) => LEAD_ROW_TITLES.includes(name));
  const detailRows = verdict.rows.filter((row) => row !== leadRow);
  const plotCard =
    !verdict.is_empty &&
    createCard(
      "",
      renderDeferred(() => loadProfilePlot(query.rank, state.ranks), PLOT_HEIGHT),
    );
  return {
    title: verdict.title,
    content: [renderVerdict(verdict, leadRow), plotCard, renderDetails(verdict, detailRows)],
  };
}
