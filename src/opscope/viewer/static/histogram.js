// The histogram of a tensor's magnitudes by power of two, with the ranges of the low-precision dtypes.
import { createChart, getThemeColor } from "opscope/charts.js";
import { createElement } from "opscope/dom.js";
import { formatInteger, formatNumber } from "opscope/format.js";

const LAYER_COLORS = { reference: "series-secondary", suspect: "series-primary", values: "series-primary" };
const BAND_HEIGHT = 0.085;
const BANDS_BOTTOM = 0.65;
const MAX_TICKS = 16;

/** List how many elements would overflow or underflow in each dtype of `limits`. */
function renderRangeErrors(limits, { exponents, counts }) {
  const countElements = (predicate) =>
    counts.reduce((total, count, index) => total + (predicate(exponents[index]) ? count : 0), 0);
  const renderDtypeSummary = ({ dtype, largest: maxValue, least: minSubnormal }) => {
    const overflowCount = countElements((exponent) => 2 ** exponent > maxValue);
    const underflowCount = countElements((exponent) => 2 ** (exponent + 1) <= minSubnormal / 2);
    const clauses = [
      overflowCount && `at least ${formatInteger(overflowCount)} ${overflowCount === 1 ? "overflows" : "overflow"}`,
      underflowCount && `${formatInteger(underflowCount)} ${underflowCount === 1 ? "underflows" : "underflow"}`,
    ].filter(Boolean);
    return createElement("span", {}, createElement("span.muted", {}, `${dtype}: `), clauses.join(", ") || "in range");
  };
  return createElement("div.toolbar.range-errors", {}, limits.map(renderDtypeSummary));
}

/** Return an axis whose coordinates are base-2 exponents and whose labels are powers of ten. */
function buildMagnitudeAxis(exponents) {
  const range = [Math.min(...exponents, -26) - 2, Math.max(...exponents, 17) + 3];
  const stride = Math.ceil((range[1] - range[0]) / Math.log2(10) / MAX_TICKS);
  const decades = Array.from({ length: 640 }, (_, index) => index - 324).filter((decade) => decade % stride === 0);
  const tickvals = decades.map((decade) => decade * Math.log2(10));
  return {
    title: "magnitude",
    range,
    tickvals,
    ticktext: decades.map((decade) => (decade ? `1e${decade}` : "1")),
    zeroline: false,
  };
}

const buildCountAxis = (maxCount) => ({
  title: "elements",
  type: "log",
  domain: [0, BANDS_BOTTOM - 0.03],
  range: [-0.5, Math.max(1, Math.log10(maxCount) + 0.2)],
  tickformat: "~s",
  dtick: Math.ceil(Math.log10(maxCount + 1) / 4),
});

/** Return one band per dtype that shows its subnormal and normal ranges. */
function buildDtypeBands(limits) {
  const getBandY = (index) => BANDS_BOTTOM + BAND_HEIGHT * index;
  const buildBand = (start, end, index, opacity) => ({
    type: "rect",
    x0: Math.log2(start),
    x1: Math.log2(end),
    yref: "paper",
    y0: getBandY(index),
    y1: getBandY(index + 0.85),
    fillcolor: getThemeColor("success"),
    opacity,
    line: { width: 0 },
  });
  const label = {
    x: 0,
    yref: "paper",
    yanchor: "middle",
    showarrow: false,
    font: { color: getThemeColor("text"), size: 11 },
  };
  return {
    shapes: limits.flatMap(({ least: minSubnormal, normal: minNormal, largest: maxValue }, index) => [
      buildBand(minSubnormal, minNormal, index, 0.12),
      buildBand(minNormal, maxValue, index, 0.32),
    ]),
    annotations: limits.map(({ dtype }, index) => ({ ...label, y: getBandY(index + 0.42), text: dtype })),
  };
}

export function renderMagnitudeHistogram({ layers, limits }) {
  const allExponents = Object.values(layers).flatMap((layer) => layer.exponents);
  if (!allExponents.length) return createElement("p.muted", {}, "The tensor has no finite nonzero elements.");
  // Without an explicit width, Plotly widens the bars to fill the gaps between them.
  const width = 0.92 / Object.keys(layers).length;
  const bars = Object.entries(layers).map(([name, { exponents, counts }], index) => ({
    type: "bar",
    name,
    x: exponents,
    y: counts,
    width,
    offset: 0.04 + index * width,
    marker: { color: getThemeColor(LAYER_COLORS[name]) },
    customdata: exponents.map(
      (exponent) => `${formatNumber(2 ** exponent, 3)} to ${formatNumber(2 ** (exponent + 1), 3)}`,
    ),
    hovertemplate: "%{customdata}: %{y:,}<extra></extra>",
  }));
  const figure = createChart({
    label: "Histogram of magnitudes",
    height: 270,
    traces: bars,
    x: buildMagnitudeAxis(allExponents),
    y: buildCountAxis(Math.max(...bars.flatMap((bar) => bar.y))),
    layout: { showlegend: bars.length > 1, ...buildDtypeBands(limits) },
  });
  return [figure, renderRangeErrors(limits, Object.values(layers).at(-1))];
}
