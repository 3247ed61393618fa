// The scalars, images, histograms and tensors that the program logged.
import { fetchRoute } from "opscope/api.js";
import { OVERLAY_AXIS, buildIntegerAxis, buildNonFiniteOverlay, createChart, getThemeColor } from "opscope/charts.js";
import { createRankSelect, renderNonFiniteBadge } from "opscope/components.js";
import { createCard, createElement, renderDeferred } from "opscope/dom.js";
import { formatDtypeAndShape, formatInteger, formatNumber } from "opscope/format.js";
import { computeColorLimit, createHeatmap } from "opscope/heatmap.js";
import { replaceQuery } from "opscope/router.js";

const MAX_PANELS = 24;
const CHART_HEIGHT = 200;

function renderScalarChart({ curve, reference }) {
  const buildLineTrace = ({ steps, values }, name, colorName, dash) => ({
    name,
    x: steps,
    y: values.map((value) => (typeof value === "string" ? null : value)),
    mode: steps.length > 60 ? "lines" : "lines+markers",
    line: { color: getThemeColor(colorName), dash, width: 1.6 },
    marker: { size: 5 },
  });
  const nonFiniteSteps = curve.steps.filter((_, index) => typeof curve.values[index] === "string");
  return createChart({
    label: "Value by step",
    height: CHART_HEIGHT + 30,
    x: { title: "step", ...buildIntegerAxis(curve.steps[0], curve.steps.at(-1)) },
    traces: [
      ...(reference ? [buildLineTrace(reference, "reference", "series-secondary", "dash")] : []),
      buildLineTrace(curve, "suspect", "series-primary"),
      buildNonFiniteOverlay(nonFiniteSteps, { showlegend: false }),
    ],
    layout: { ...OVERLAY_AXIS, showlegend: !!reference },
  });
}

const buildUnitEdges = (length) => Array.from({ length: length + 1 }, (_, index) => index);

function renderImageSummary({ images, nan, inf }) {
  const imageElements = images.map((src, index) => createElement("img", { src, alt: `Image ${index}` }));
  return createElement("div.images", {}, imageElements, createElement("p", {}, renderNonFiniteBadge({ nan, inf })));
}

function renderHistogramSummary({ bins }) {
  const y = bins.map(([, , count]) => count);
  if (!y.some(Boolean)) return createElement("p.muted", {}, "The tensor has no finite elements.");
  const x = bins.map(([low, high]) => low / 2 + high / 2);
  const width = bins.length > 1 ? bins.map(([low, high]) => high - low) : undefined;
  const marker = { color: getThemeColor("series-primary"), line: { color: getThemeColor("surface"), width: 0.5 } };
  return createChart({ label: "Histogram", height: CHART_HEIGHT, traces: [{ type: "bar", x, y, width, marker }] });
}

function renderTensorSummary(summary) {
  const { cells, shape } = summary;
  const [height, width] = [cells.length, cells[0]?.length ?? 0];
  const isTruncated = height * width < shape.reduce((a, b) => a * b, 1);
  const caption = createElement(
    "p.mono.muted",
    {},
    formatDtypeAndShape(summary),
    isTruncated && ", first rows and columns",
  );
  if (height * width <= 1) return [caption, createElement("p.mono", {}, formatNumber(cells[0]?.[0], 9))];
  const heatmapOptions = {
    cells,
    limit: computeColorLimit(cells),
    rows: buildUnitEdges(height),
    columns: buildUnitEdges(width),
  };
  return [caption, createHeatmap({ label: "Heatmap", height: CHART_HEIGHT - 20, ...heatmapOptions })];
}

const SUMMARY_RENDERERS = { image: renderImageSummary, histogram: renderHistogramSummary, tensor: renderTensorSummary };

async function loadSummary(series, step) {
  const summary = await fetchRoute("summary", { ...series, step: series.kind === "scalar" ? null : step });
  if (series.kind === "scalar") return renderScalarChart(summary);
  const label = createElement("span.muted", {}, `step ${summary.step}`);
  const slider =
    summary.steps.length > 1 &&
    createElement("input.slider", {
      type: "range",
      min: 0,
      max: summary.steps.length - 1,
      value: summary.steps.indexOf(summary.step),
      "aria-label": "Step",
      "data-focus-key": `${series.kind} ${series.tag}`,
      oninput: (event) => (label.textContent = `step ${summary.steps[event.target.value]}`),
      onchange: (event) => replaceQuery({ step: summary.steps[event.target.value] }),
    });
  return [createElement("div.toolbar", {}, label, slider), SUMMARY_RENDERERS[series.kind](summary)];
}

export async function renderSummariesView(query, state) {
  const { series } = await fetchRoute("summaries");
  if (!series.length) {
    const emptyMessage = [
      "This run has no summaries. A program adds them with ",
      createElement("code", {}, 'opscope.summary.scalar("loss", loss)'),
      ".",
    ];
    return { title: "Summaries", content: [createCard("", createElement("p.muted", {}, emptyMessage))] };
  }
  const rank = Number(query.rank ?? series[0].rank);
  const searchText = (query.q ?? "").toLowerCase();
  const matchingSeries = series.filter((entry) => entry.rank === rank && entry.tag.toLowerCase().includes(searchText));
  const searchInput = createElement("input.search", {
    id: "search",
    type: "search",
    value: query.q,
    placeholder: "Search tags  ( / )",
    "aria-label": "Search",
    "data-focus-key": "q",
    oninput: (event) => replaceQuery({ q: event.target.value }),
  });
  const controls = createElement(
    "div.toolbar",
    {},
    searchInput,
    createRankSelect(state.ranks, rank, (selectedRank) => replaceQuery({ rank: selectedRank })),
    matchingSeries.length > MAX_PANELS &&
      createElement(
        "span.muted",
        {},
        `The first ${MAX_PANELS} of ${formatInteger(matchingSeries.length)}. Search for the others.`,
      ),
  );
  const renderPanel = (entry) =>
    createCard(
      [entry.tag, createElement("small", {}, entry.kind)],
      renderDeferred(() => loadSummary(entry, query.step), CHART_HEIGHT),
    );
  const panels = matchingSeries.length
    ? matchingSeries.slice(0, MAX_PANELS).map(renderPanel)
    : createElement("p.muted", {}, "No summary matches.");
  // Prerendering lets a slider keep the focus when the page is replaced.
  return { title: "Summaries", content: [controls, createElement("div.columns", {}, panels)], shouldPrerender: true };
}
