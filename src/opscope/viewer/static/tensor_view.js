// The tensor inspector. In the URL, `at` is the selected element, `axes` the plane, and `window` the zoomed range.
import { fetchRoute } from "opscope/api.js";
import { renderNonFiniteBadge, renderOperatorLink, renderTensorTable } from "opscope/components.js";
import { createCard, createElement, createSelect, joinClassNames, renderDeferred, renderError } from "opscope/dom.js";
import { formatDtypeAndShape, formatInteger, formatNumber } from "opscope/format.js";
import { computeColorLimit, createHeatmap, moveCursorMarker } from "opscope/heatmap.js";
import { renderMagnitudeHistogram } from "opscope/histogram.js";
import { buildUpdatedUrl, getIdentity, navigate, replaceQuery } from "opscope/router.js";
import { TensorCursor, clamp } from "opscope/tensor_cursor.js";

const LAYER_TITLES = { reference: "Reference", suspect: "Suspect", difference: "Suspect − reference" };
const AXIS_ROLES = [
  ["", "fixed"],
  [0, "rows"],
  [1, "columns"],
];

/** Charts are reused when the cursor moves within the plane, so that the arrow keys respond quickly. */
const chartCache = { cursor: null, heatmaps: {}, histogram: {} };

function getOrCreateChart(name, key, createContent) {
  if (chartCache[name].key !== key || !chartCache[name].element.isConnected)
    chartCache[name] = { key, element: createContent() };
  return chartCache[name].element;
}

function renderAxisControl(cursor, axis) {
  const { shape, indices, planeAxes } = cursor;
  const indexInput = createElement("input", {
    type: "number",
    min: 0,
    max: shape[axis] - 1,
    value: indices[axis],
    "aria-label": `Index on axis ${axis}`,
    "data-focus-key": `index ${axis}`,
    onchange: (event) => cursor.moveAlongAxis(axis, event.target.value),
  });
  const role = planeAxes.includes(axis) ? planeAxes.indexOf(axis) : "";
  const roleSelect =
    shape.length > 1 &&
    createSelect(`Role of axis ${axis}`, AXIS_ROLES, role, (selectedRole) => cursor.assignAxisRole(axis, selectedRole));
  return createElement(
    "label.axis",
    {},
    createElement("span.muted", {}, `axis ${axis}`),
    indexInput,
    createElement("span.muted", {}, `of ${formatInteger(shape[axis])}`),
    roleSelect,
  );
}

const renderLayers = (layers, renderLayer) =>
  createElement(
    "div.layers",
    {},
    Object.entries(layers).map(([name, content]) =>
      createElement(
        "div",
        { "data-layer": name },
        LAYER_TITLES[name] && createElement("h2", {}, LAYER_TITLES[name]),
        renderLayer(content, name),
      ),
    ),
  );

/** Store a Plotly zoom in the URL, and clamp the cursor to the new range so that the value tables follow it. */
function applyZoom(layoutChange, { rows, columns, sizes }) {
  if (!Object.keys(layoutChange).some((key) => key.includes(".range["))) return;
  const getAxisRange = (axis, edges, size) => {
    const ends = [0, 1].map((end) => layoutChange[`${axis}.range[${end}]`]);
    if (ends[0] === undefined) return [edges[0], edges.at(-1)];
    const start = clamp(Math.round(Math.min(...ends)), 0, size - 1);
    return [start, clamp(Math.round(Math.max(...ends)) + 1, start + 1, size)];
  };
  const ranges = [getAxisRange("yaxis", rows, sizes[0]), getAxisRange("xaxis", columns, sizes[1])];
  const planeIndices = ranges.map(([start, end], axisIndex) =>
    clamp(chartCache.cursor.planeIndices[axisIndex], start, end - 1),
  );
  navigate(
    buildUpdatedUrl({ window: ranges.join(","), at: chartCache.cursor.getIndicesAt(...planeIndices).join(",") }),
  );
}

/** Move the cursor to the element that the clicked cell displays. A cell may aggregate many elements. */
async function selectClickedElement({ x, y }, layer, plane, { rows, columns }) {
  const findCellEdges = (edges, coordinate) =>
    edges.slice(edges.findLastIndex((edge) => edge <= Math.round(coordinate))).slice(0, 2);
  const { at: indices } = await fetchRoute("pick", {
    ...plane,
    layer,
    window: [findCellEdges(rows, y), findCellEdges(columns, x)].join(","),
  });
  replaceQuery({ at: indices.join(",") });
}

async function loadHeatmaps(plane, cursor, isComplex) {
  const planeData = await fetchRoute("plane", plane);
  const { rows, columns, cells } = planeData;
  const sharedLimit = computeColorLimit(
    Object.entries(cells).flatMap(([name, layerCells]) => (name === "difference" ? [] : layerCells)),
  );
  const [y, x] = cursor.planeAxes.map((axis) => (axis === null ? { visible: false } : { title: `axis ${axis}` }));
  const renderHeatmap = (layerCells, name) =>
    createHeatmap({
      label: `Heatmap of the ${name}`,
      cells: layerCells,
      rows,
      columns,
      limit: name === "difference" ? computeColorLimit(layerCells) : sharedLimit,
      height: clamp(rows.length * 22 + 80, 150, 280),
      cursor: chartCache.cursor.planeIndices,
      y,
      x,
      events: {
        click: ({ points }) => selectClickedElement(points[0], name, plane, planeData),
        relayout: (layoutChange) => applyZoom(layoutChange, planeData),
      },
    });
  const poolSizes = [rows, columns].map((edges) => edges[1] - edges[0]);
  const caption = [
    isComplex && "Complex numbers are shown as magnitudes. ",
    poolSizes.some((size) => size > 1) &&
      `Each cell aggregates ${poolSizes.map(formatInteger).join(" × ")} elements, and shows a NaN if there is one, or else the largest magnitude. `,
    "Click to select an element, drag to zoom. ",
    plane.window &&
      createElement("button", { onclick: () => navigate(buildUpdatedUrl({ window: null })) }, "Reset zoom"),
  ];
  return [renderLayers(cells, renderHeatmap), createElement("p.muted", {}, caption)];
}

function renderValueTables({ first: [top, left], tables }, cursor) {
  const renderCell = (text, row, column) => {
    const selected = row === cursor.planeIndices[0] && column === cursor.planeIndices[1];
    const onclick = () => cursor.moveTo(row, column);
    return createElement(
      "td",
      { class: joinClassNames({ selected, "non-finite": /nan|inf/.test(text) }), onclick },
      text,
    );
  };
  const renderRow = (texts, rowOffset) => {
    const cells = texts.map((text, columnOffset) => renderCell(text, top + rowOffset, left + columnOffset));
    return createElement("tr", {}, createElement("th", {}, cursor.axes.length > 1 && top + rowOffset), cells);
  };
  const renderTable = (rows) => {
    const headings = rows[0].map((_, columnOffset) => createElement("th", {}, left + columnOffset));
    return createElement(
      "table.values.mono",
      {},
      createElement("thead", {}, createElement("tr", {}, createElement("th"), headings)),
      createElement("tbody", {}, rows.map(renderRow)),
    );
  };
  return renderLayers(tables, renderTable);
}

function describeDifference(error) {
  if (error === null) return "The relative error is undefined or unmeasured";
  return error ? `The tensors differ by ${formatNumber(error, 3)} (relative L2)` : "The tensors are bit-identical";
}

function renderTensorHeader({
  tensor,
  op,
  pair,
  error,
  is_weak: isPermuted,
  missing: missingReason,
  is_verified: isVerified,
}) {
  const name = createElement(
    "h1",
    {},
    tensor.name ?? "Tensor",
    " ",
    createElement("span.muted", {}, formatDtypeAndShape(tensor)),
  );
  const origin = op ? ["from ", renderOperatorLink(op), ` (operator ${op.id}), `] : tensor.role && `${tensor.role}, `;
  const originLabel = createElement(
    "span.muted",
    {},
    origin,
    `step ${tensor.step}`,
    tensor.side && ", in the reference",
  );
  const differenceText = describeDifference(error);
  const notes = [
    missingReason,
    isPermuted && "The counterpart has a different element order, so the two are not shown side by side.",
    !isVerified && "The tensor is too large to verify against its hash in the viewer.",
  ].filter(Boolean);
  return createElement(
    "section.stack",
    {},
    createElement(
      "div.toolbar",
      {},
      name,
      tensor.stats && renderNonFiniteBadge(tensor.stats),
      originLabel,
      pair && createElement("span.align-end", {}, differenceText),
    ),
    renderTensorTable(pair ?? [tensor]),
    notes.map((text) => createElement("p.muted.wrap", {}, text)),
  );
}

/** Return the buttons that search for an element, and their keyboard shortcuts. */
function createSearchControls(identity, { tensor, layers }) {
  const statusElement = createElement("span.muted", { role: "status" });
  const createSearchHandler = (criterion) => async () => {
    statusElement.textContent = "Searching…";
    const searchResult = await fetchRoute("find", { ...identity, what: criterion }).catch((error) =>
      statusElement.replaceChildren(renderError(error)),
    );
    if (searchResult) statusElement.textContent = searchResult.at ? "" : "No match.";
    if (searchResult?.at) navigate(buildUpdatedUrl({ at: searchResult.at.join(","), window: null }));
  };
  const hasNonFinite = tensor.stats && renderNonFiniteBadge(tensor.stats);
  const searches = [
    layers.length > 1 && ["w", "worst", "Largest difference"],
    hasNonFinite && ["n", "flaw", "First NaN or Inf"],
    ["l", "largest", "Largest magnitude"],
  ].filter(Boolean);
  const createButton = ([key, criterion, label], index) =>
    createElement(
      index ? "button" : "button.primary",
      { title: key, "data-focus-key": criterion, onclick: createSearchHandler(criterion) },
      label,
    );
  return {
    buttons: [createElement("span.align-end", {}, statusElement), searches.map(createButton)],
    shortcuts: Object.fromEntries(searches.map(([key, criterion]) => [key, createSearchHandler(criterion)])),
  };
}

export async function renderTensorView(query, state) {
  const identity = getIdentity(query);
  const page = await fetchRoute("tensor", identity);
  const { tensor } = page;
  const title = `${tensor.name ?? "tensor"} ${formatDtypeAndShape(tensor)}`;
  if (!page.layers.length) return { title, content: [renderTensorHeader(page)] };

  const neighborhood = await fetchRoute("values", { ...identity, at: query.at, axes: query.axes });
  const cursor = new TensorCursor(tensor.shape.length ? tensor.shape : [1], neighborhood.at, neighborhood.axes);
  const buildCacheKey = (parameters) =>
    JSON.stringify([parameters, state.version, document.documentElement.dataset.theme]);
  const histogram = getOrCreateChart("histogram", buildCacheKey(identity), () =>
    renderDeferred(async () => renderMagnitudeHistogram(await fetchRoute("histogram", identity)), 290),
  );
  const histogramCard = createCard(
    "Magnitudes, and the range of each low-precision dtype (lighter: subnormal)",
    histogram,
  );
  if (tensor.shape.every((size) => size === 1)) {
    return {
      title,
      content: [
        renderTensorHeader(page),
        createCard("Exact value", renderValueTables(neighborhood, cursor)),
        histogramCard,
      ],
    };
  }

  const plane = {
    ...identity,
    at: cursor.getIndicesAt(0, 0).join(","),
    axes: cursor.axes.join(","),
    window: query.window,
  };
  chartCache.cursor = cursor;
  const isComplex = tensor.dtype.startsWith("complex");
  const heatmaps = getOrCreateChart("heatmaps", buildCacheKey(plane), () =>
    renderDeferred(() => loadHeatmaps(plane, cursor, isComplex), 140),
  );
  for (const heatmap of heatmaps.querySelectorAll(".chart")) moveCursorMarker(heatmap, cursor.planeIndices);
  const { buttons, shortcuts } = createSearchControls(identity, page);
  const controls = createElement(
    "div.toolbar",
    {},
    cursor.shape.map((_, axis) => renderAxisControl(cursor, axis)),
    buttons,
  );
  const createMoveHandler = (rowOffset, columnOffset) => () =>
    cursor.moveTo(cursor.planeIndices[0] + rowOffset, cursor.planeIndices[1] + columnOffset);
  return {
    title,
    content: [
      renderTensorHeader(page),
      createCard("", createElement("div.stack", {}, controls, heatmaps)),
      createCard(
        ["Exact values", createElement("small", { id: "element" }, `around [${cursor.indices.join(", ")}]`)],
        renderValueTables(neighborhood, cursor),
      ),
      histogramCard,
    ],
    shortcuts: {
      ArrowUp: createMoveHandler(-1, 0),
      ArrowDown: createMoveHandler(1, 0),
      ArrowLeft: createMoveHandler(0, -1),
      ArrowRight: createMoveHandler(0, 1),
      ...shortcuts,
    },
  };
}
