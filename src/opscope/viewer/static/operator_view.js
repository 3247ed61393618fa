// The operator page: location, tensors, dataflow graph, and statistics across steps.
import { fetchRoute } from "opscope/api.js";
import {
  OVERLAY_AXIS,
  buildIntegerAxis,
  buildNonFiniteOverlay,
  buildVerticalLine,
  createChart,
  getThemeColor,
} from "opscope/charts.js";
import {
  getItemUrl,
  renderItemLink,
  renderOperatorList,
  renderReplayCommand,
  renderSourceLine,
  renderTensorTable,
} from "opscope/components.js";
import { renderDataflowGraph } from "opscope/dataflow_graph.js";
import { createCard, createDefinitionList, createElement, renderDeferred } from "opscope/dom.js";
import { formatCount } from "opscope/format.js";
import { getIdentity, navigate } from "opscope/router.js";

const STATISTIC_LINE_STYLES = [
  ["max", "series-secondary", "solid"],
  ["mean", "muted", "dot"],
  ["min", "series-primary", "solid"],
  ["std", "success", "dash"],
];

async function loadHistoryChart(op, openOperator) {
  const history = await fetchRoute("history", getIdentity(op));
  if (history.step.length < 2) return createElement("p.muted", {}, "This operator ran in one step only.");
  const mode = history.step.length > 60 ? "lines" : "lines+markers";
  const nonFiniteSteps = history.step.filter(
    (_, index) => history.nan[index] + history.pos_inf[index] + history.neg_inf[index],
  );
  const lines = STATISTIC_LINE_STYLES.map(([name, colorName, dash]) => ({
    name,
    x: history.step,
    y: history[name],
    mode,
    line: { color: getThemeColor(colorName), dash, width: 1.5 },
  }));
  return createChart({
    label: "Statistics of the first output by step",
    height: 210,
    traces: [...lines, buildNonFiniteOverlay(nonFiniteSteps, { showlegend: nonFiniteSteps.length > 0 })],
    x: { title: "step", ...buildIntegerAxis(history.step[0], history.step.at(-1)) },
    layout: { ...OVERLAY_AXIS, showlegend: true, shapes: [buildVerticalLine(op.step, "muted", "dot")] },
    events: { click: ({ points }) => openOperator(history.id[history.step.indexOf(points[0].x)]) },
  });
}

export async function renderOperatorView(query) {
  const page = await fetchRoute("operator", getIdentity(query));
  const { op, inputs, outputs, path } = page;
  const getOperatorUrl = (id) => id !== null && getItemUrl("operator", { ...op, id });
  const openOperator = (id) => getOperatorUrl(id) && navigate(getOperatorUrl(id));
  const argumentText = page.arguments.map(([name, value]) => `${name}=${value}`).join(", ");
  const createNavigationButton = (selector, id, title, label) =>
    createElement(selector, { disabled: !getOperatorUrl(id), onclick: () => openOperator(id), title }, label);
  const propertyRows = [
    op.kernel && ["Kernel", op.kernel],
    op.fused && ["Fused", op.fused.join(", ")],
    op.forward !== null && ["Forward", renderItemLink("operator", { ...op, id: op.forward }, `operator ${op.forward}`)],
    argumentText && ["Arguments", createElement("span.mono", {}, argumentText)],
  ].filter(Boolean);
  const header = createElement(
    "section.stack",
    {},
    createElement(
      "div.toolbar",
      {},
      createElement(
        "h1",
        {},
        op.type,
        op.overload && op.overload !== "default" && createElement("span.muted", {}, `.${op.overload}`),
      ),
      createElement("span.muted.wrap", {}, op.place, op.side && " (in the reference)"),
      createNavigationButton("button.align-end", page.previous, "k", "← Previous"),
      createNavigationButton("button", page.next, "j", "Next →"),
    ),
    renderSourceLine(op),
    propertyRows.length > 0 && createDefinitionList(propertyRows),
    renderReplayCommand(page.replay),
  );
  const renderTensorCard = (title, tensors) =>
    createCard(title, tensors.length ? renderTensorTable(tensors) : createElement("p.muted", {}, "None"));
  const createOpenFirstHandler = (tensors) => () =>
    tensors[0] && getItemUrl("tensor", tensors[0]) && navigate(getItemUrl("tensor", tensors[0]));
  return {
    title: `${op.type} #${op.id}`,
    content: [
      header,
      createElement("div.columns", {}, renderTensorCard("Inputs", inputs), renderTensorCard("Outputs", outputs)),
      page.unlisted > 0 &&
        createElement(
          "p.muted",
          {},
          `${formatCount(page.unlisted, "more tensor")} ${page.unlisted === 1 ? "is" : "are"} not listed.`,
        ),
      createCard("Dataflow", renderDataflowGraph(page.graph)),
      createElement(
        "div.columns",
        {},
        path.length > 0 && createCard("Propagation path of the NaN or Inf", renderOperatorList(path, op)),
        outputs.length > 0 &&
          createCard(
            "First output by step",
            renderDeferred(() => loadHistoryChart(op, openOperator), 20),
          ),
      ),
    ],
    shortcuts: {
      j: () => openOperator(page.next),
      k: () => openOperator(page.previous),
      i: createOpenFirstHandler(inputs),
      o: createOpenFirstHandler(outputs),
    },
  };
}
