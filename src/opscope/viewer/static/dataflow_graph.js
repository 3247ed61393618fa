// The dataflow graph around one operator, laid out from left to right.
import { getItemUrl } from "opscope/components.js";
import { createSvgElement, joinClassNames } from "opscope/dom.js";
import { formatDtypeAndShape, formatSourceLocation, truncateText } from "opscope/format.js";

const [NODE_WIDTH, NODE_HEIGHT] = [200, 44];
const [GAP_X, GAP_Y] = [52, 10];
const MARGIN = 3;

function renderNode({ op, tensor, flaws: nonFiniteSummary, layer, x, y }) {
  const title = op ? op.type : (tensor.name ?? "input");
  const detail = op ? `#${op.id} · ${op.module || formatSourceLocation(op) || op.phase}` : formatDtypeAndShape(tensor);
  const href = layer === 0 ? null : getItemUrl(op ? "operator" : "tensor", op ?? tensor);
  const classNames = joinClassNames({ tensor, center: layer === 0, "non-finite": nonFiniteSummary });
  return createSvgElement(
    href ? "a" : "g",
    { href, class: classNames },
    createSvgElement(
      "g",
      { transform: `translate(${x} ${y})` },
      createSvgElement("title", {}, [title, detail, nonFiniteSummary].filter(Boolean).join("\n")),
      createSvgElement("rect", { width: NODE_WIDTH, height: NODE_HEIGHT, rx: tensor ? NODE_HEIGHT / 2 : 7 }),
      createSvgElement("text", { x: 14, y: 18 }, truncateText(title, 25)),
      createSvgElement("text", { x: 14, y: 35, class: "muted" }, truncateText(detail, nonFiniteSummary ? 21 : 28)),
      nonFiniteSummary &&
        createSvgElement(
          "text",
          { x: NODE_WIDTH - 10, y: 35, class: "non-finite", "text-anchor": "end" },
          nonFiniteSummary.includes("NaN") ? "NaN" : "Inf",
        ),
    ),
  );
}

function renderEdge(source, target) {
  const [x0, y0, x1, y1] = [
    source.x + NODE_WIDTH,
    source.y + NODE_HEIGHT / 2,
    target.x - 2,
    target.y + NODE_HEIGHT / 2,
  ];
  const controlX = (x0 + x1) / 2;
  const d = `M${x0} ${y0}C${controlX} ${y0} ${controlX} ${y1} ${x1} ${y1}`;
  return createSvgElement("path", {
    d,
    class: joinClassNames({ "non-finite": source.flaws }),
    "marker-end": "url(#arrowhead)",
  });
}

function renderArrowheadMarker() {
  const size = { markerUnits: "userSpaceOnUse", markerWidth: 8, markerHeight: 8, refX: 7, refY: 4 };
  return createSvgElement(
    "marker",
    { id: "arrowhead", orient: "auto", ...size },
    createSvgElement("path", { d: "M0 0L8 4L0 8z" }),
  );
}

/** Return an SVG with one column per layer. `truncatedLayers` marks the layers that have further nodes. */
export function renderDataflowGraph({ nodes, edges, more: truncatedLayers }) {
  const layers = [...Map.groupBy(nodes, (node) => node.layer)].sort(([a], [b]) => a - b);
  const [columnStride, rowStride] = [NODE_WIDTH + GAP_X, NODE_HEIGHT + GAP_Y];
  const heights = layers.map(
    ([layer, layerNodes]) => (layerNodes.length + (truncatedLayers[layer] ? 0.5 : 0)) * rowStride,
  );
  const maxHeight = Math.max(...heights);
  const positionedNodes = new Map();
  const overflowLabels = [];
  layers.forEach(([layer, layerNodes], column) => {
    const x = MARGIN + column * columnStride;
    const top = MARGIN + (maxHeight - heights[column]) / 2;
    layerNodes.forEach((node, row) => positionedNodes.set(node.key, { ...node, x, y: top + row * rowStride }));
    if (truncatedLayers[layer])
      overflowLabels.push(
        createSvgElement(
          "text",
          { x: x + 14, y: top + layerNodes.length * rowStride + 10, class: "muted" },
          "and more",
        ),
      );
  });
  const width = layers.length * columnStride - GAP_X + 2 * MARGIN;
  const height = maxHeight - GAP_Y + 2 * MARGIN;
  const attributes = { class: "graph", width, height, viewBox: `0 0 ${width} ${height}`, "aria-label": "Dataflow" };
  const edgeElements = edges.map(([start, end]) => renderEdge(positionedNodes.get(start), positionedNodes.get(end)));
  return createSvgElement(
    "svg",
    attributes,
    renderArrowheadMarker(),
    edgeElements,
    [...positionedNodes.values()].map(renderNode),
    overflowLabels,
  );
}
