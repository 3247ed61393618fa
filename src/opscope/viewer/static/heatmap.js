// The heatmap of a 2D slice. Negative values are blue and positive ones orange; NaN and Inf have markers.
import { buildIntegerAxis, buildNonFiniteTrace, createChart, getThemeColor, isChartRendered } from "opscope/charts.js";
import { formatNumber, parseNumber } from "opscope/format.js";

const NON_FINITE_MARKERS = [
  { name: "NaN", symbol: "x", test: Number.isNaN },
  { name: "+Inf", symbol: "triangle-up", test: (value) => value === Infinity },
  { name: "−Inf", symbol: "triangle-down", test: (value) => value === -Infinity },
];
const MAX_MARKERS = 600;
const MIN_MASK_MAGNITUDE = 2 ** 96;
const LEGEND_HEIGHT = 30;

/** Return the end of the color scale. Mask values would dominate it, so they count only if all others are zero. */
export function computeColorLimit(cells) {
  const magnitudes = cells.flat().filter(Number.isFinite).map(Math.abs);
  const findMaximum = (values) => values.reduce((a, b) => Math.max(a, b), 0);
  return findMaximum(magnitudes.filter((magnitude) => magnitude < MIN_MASK_MAGNITUDE)) || findMaximum(magnitudes);
}

const getCursorCoordinates = (cursor) => ({ x: cursor ? [cursor[1]] : [], y: cursor ? [cursor[0]] : [] });

export function moveCursorMarker(heatmap, cursor) {
  const { x, y } = getCursorCoordinates(cursor);
  if (isChartRendered(heatmap)) Plotly.restyle(heatmap, { x: [x], y: [y] }, heatmap.data.length - 1);
}

/** Return markers for the cells that pass `test`, subsampled to about `MAX_MARKERS`. */
function buildMarkerTrace({ name, symbol, test }, values, rows, columns) {
  const matchingCells = values.flatMap((row, rowIndex) =>
    row.flatMap((value, columnIndex) => (test(value) ? [[rowIndex, columnIndex]] : [])),
  );
  const stride = Math.ceil(Math.sqrt(matchingCells.length / MAX_MARKERS));
  const sampledCells = matchingCells.filter(
    ([rowIndex, columnIndex], index) => !index || (rowIndex % stride === 0 && columnIndex % stride === 0),
  );
  const getCellCenter = (edges, index) => (edges[index] + edges[index + 1] - 1) / 2;
  const x = sampledCells.map(([, columnIndex]) => getCellCenter(columns, columnIndex));
  const y = sampledCells.map(([rowIndex]) => getCellCenter(rows, rowIndex));
  const size = Math.max(3, Math.min(12, 200 / Math.max(rows.length, columns.length / 1.5)));
  const marker = { color: getThemeColor("non-finite"), symbol, size };
  return buildNonFiniteTrace(x, y, { name, marker, showlegend: sampledCells.length > 0, hoverinfo: "skip" });
}

/** Normalize `values` by `limit`, because Plotly's color scales overflow near the limits of float64. */
function buildColorScale(values, limit) {
  const normalizeValue = (value) => (Number.isFinite(value) ? Math.max(-1, Math.min(value / limit, 1)) : null);
  const ticktext = [-limit, 0, limit].map((tickValue) => formatNumber(tickValue, 3));
  return {
    z: values.map((row) => row.map(normalizeValue)),
    zmin: -1,
    zmax: 1,
    colorscale: [
      [0, getThemeColor("series-primary")],
      [0.5, getThemeColor("grid")],
      [1, getThemeColor("series-secondary")],
    ],
    colorbar: { thickness: 9, outlinewidth: 0, xpad: 4, ypad: 0, tickvals: [-1, 0, 1], ticktext },
  };
}

/** Return a layer that tints every NaN or Inf cell, including those without a marker. */
const buildNonFiniteTint = (values) => ({
  z: values.map((row) => row.map((value) => (Number.isFinite(value) ? null : 1))),
  opacity: 0.3,
  colorscale: [
    [0, getThemeColor("non-finite")],
    [1, getThemeColor("non-finite")],
  ],
  showscale: false,
});

/** Create a heatmap. `rows` and `columns` are the cell edges, and `cursor` is the selected [row, column]. */
export function createHeatmap({ label, cells, rows, columns, limit, height, cursor, x, y, events }) {
  const values = cells.map((row) => row.map(parseNumber));
  const grid = {
    type: "heatmap",
    x: columns.map((edge) => edge - 0.5),
    y: rows.map((edge) => edge - 0.5),
    hoverongaps: false,
    text: values.map((row) => row.map((value) => formatNumber(value, 6))),
    hovertemplate: "%{text}<extra></extra>",
  };
  const markerTraces = NON_FINITE_MARKERS.map((kind) => buildMarkerTrace(kind, values, rows, columns));
  const cursorTrace = {
    ...getCursorCoordinates(cursor),
    mode: "markers",
    hoverinfo: "skip",
    showlegend: false,
    marker: { symbol: "circle-open", size: 17, color: getThemeColor("text"), line: { width: 2 } },
  };
  const buildAxis = (start, end) => ({
    range: [start - 0.5, end - 0.5],
    showgrid: false,
    ...buildIntegerAxis(Math.min(start, end), Math.max(start, end)),
  });
  return createChart({
    label,
    events,
    height,
    traces: [
      { ...grid, ...buildColorScale(values, limit || 1) },
      { ...grid, ...buildNonFiniteTint(values) },
      ...markerTraces,
      cursorTrace,
    ],
    x: { ...buildAxis(columns[0], columns.at(-1)), ...x },
    y: { ...buildAxis(rows.at(-1), rows[0]), ...y },
    layout: { showlegend: true, margin: { l: 10, r: 10, t: LEGEND_HEIGHT, b: 10 } },
  });
}
