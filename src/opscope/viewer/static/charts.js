// Plotly charts. Plotly is large, so it loads after the text is rendered. It parses labels as HTML, so never pass it
// text from a run.
import { createElement, renderError } from "opscope/dom.js";
import { formatNumber } from "opscope/format.js";

const MAX_DECADE_TICKS = 6;
const renderedCharts = new Set();

/** Return the value of the CSS custom property `--name`. */
export const getThemeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Return a chart element, which is `aria-busy` until Plotly has rendered it. */
export function createChart({ label, height, traces, x = {}, y = {}, layout = {}, events = {} }) {
  const element = createElement("div.chart", { role: "img", "aria-label": label, "aria-busy": "true" });
  element.style.height = `${height}px`;
  const buildAxis = (overrides) => ({
    gridcolor: getThemeColor("grid"),
    linecolor: getThemeColor("border"),
    zerolinecolor: getThemeColor("border"),
    automargin: true,
    exponentformat: "e",
    ...overrides,
    title: { text: overrides.title, standoff: 6 },
  });
  const fullLayout = {
    margin: { l: 10, r: 10, t: 18, b: 10 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: getThemeColor("muted"), family: "system-ui, sans-serif", size: 12 },
    hovermode: "closest",
    showlegend: false,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: buildAxis(x),
    yaxis: buildAxis(y),
    ...layout,
  };
  const renderPlot = async () => {
    await import("opscope/plotly.js");
    await Plotly.newPlot(element, traces, fullLayout, { displayModeBar: false, responsive: true, showTips: false });
    for (const [name, listener] of Object.entries(events)) element.on(`plotly_${name}`, listener);
    renderedCharts.add(element);
  };
  // Render once the element is attached and has a width.
  const observer = new ResizeObserver(() => {
    if (!element.offsetWidth) return;
    observer.disconnect();
    renderPlot()
      .catch((error) => element.replaceChildren(renderError(error)))
      .then(() => element.removeAttribute("aria-busy"));
  });
  observer.observe(element);
  return element;
}

export const isChartRendered = (element) => renderedCharts.has(element);

/** Free the Plotly resources of charts that are no longer in the document. */
export function releaseDetachedCharts() {
  for (const element of [...renderedCharts].filter((chart) => !chart.isConnected)) {
    Plotly.purge(element);
    renderedCharts.delete(element);
  }
}

export const buildVerticalLine = (x, colorName, dash = "solid", width = 1) => ({
  type: "line",
  x0: x,
  x1: x,
  yref: "paper",
  y0: 0,
  y1: 1,
  line: { color: getThemeColor(colorName), width, dash },
});

export const buildAnnotation = (x, text, colorName, overrides = {}) => ({
  x,
  y: 1,
  yref: "paper",
  yanchor: "bottom",
  text,
  showarrow: false,
  font: { color: getThemeColor(colorName), size: 11 },
  ...overrides,
});

export const buildNonFiniteTrace = (x, y, overrides = {}) => ({
  x,
  y,
  mode: "markers",
  name: "NaN or Inf",
  marker: { color: getThemeColor("non-finite"), symbol: "x", size: 7 },
  cliponaxis: false,
  ...overrides,
});

/** A hidden y axis from 0 to 1, which positions markers independently of the data's scale. */
export const OVERLAY_AXIS = { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } };
/** Return NaN or Inf markers along the top of a chart. The layout must include `OVERLAY_AXIS`. */
export const buildNonFiniteOverlay = (x, overrides) =>
  buildNonFiniteTrace(
    x,
    x.map(() => 0.97),
    { yaxis: "y2", hovertemplate: "%{x}: NaN or Inf<extra></extra>", ...overrides },
  );

/** Return the options of an axis with ticks at integers only. */
export const buildIntegerAxis = (first, last) => ({
  tickformat: ",d",
  dtick: last - first < 12 ? 1 : undefined,
  zeroline: false,
});

/**
 * Return a logarithmic axis with ticks at powers of ten, and the y coordinates of `magnitudes`. With `showsZero`, zeros
 * are plotted at an extra tick below the smallest power.
 */
export function buildLogAxis(magnitudes, showsZero) {
  const exponents = magnitudes.filter((magnitude) => magnitude > 0).map(Math.log10);
  const [minExponent, maxExponent] = exponents.length ? [Math.min(...exponents), Math.max(...exponents)] : [-8, 0];
  const stride = Math.ceil((maxExponent - minExponent + 1) / MAX_DECADE_TICKS);
  const firstTick = Math.floor(minExponent / stride) * stride;
  const lastTick = Math.max(Math.ceil(maxExponent), firstTick + stride);
  const ticks = [];
  for (let exponent = firstTick; exponent <= lastTick; exponent += stride)
    ticks.push([exponent, formatNumber(10 ** exponent, 2)]);
  const hasZero = showsZero && magnitudes.includes(0);
  if (hasZero) ticks.unshift([firstTick - stride, "0"]);
  return {
    heights: magnitudes.map((magnitude) =>
      magnitude > 0 ? Math.log10(magnitude) : magnitude === 0 && hasZero ? firstTick - stride : null,
    ),
    axis: {
      range: [ticks[0][0] - stride / 4, lastTick + stride / 2],
      zeroline: false,
      tickvals: ticks.map(([exponent]) => exponent),
      ticktext: ticks.map(([, text]) => text),
    },
  };
}
