// The entry point: renders the view that the URL names, polls a live run, and handles keyboard shortcuts.
import { clearResponseCache, fetchRoute, isReport } from "opscope/api.js";
import { releaseDetachedCharts } from "opscope/charts.js";
import { getCulpritTarget } from "opscope/components.js";
import { renderDebuggerBar } from "opscope/debugger_bar.js";
import { createCard, createDefinitionList, createElement, flattenChildren, renderError } from "opscope/dom.js";
import { renderHitsView } from "opscope/hits_view.js";
import { renderOperatorView } from "opscope/operator_view.js";
import { renderOperatorsView } from "opscope/operators_view.js";
import { buildUrl, navigate, parseLocation } from "opscope/router.js";
import { renderSummariesView } from "opscope/summaries_view.js";
import { renderTensorView } from "opscope/tensor_view.js";
import { renderVerdictView } from "opscope/verdict_view.js";

const VIEW_RENDERERS = new Map(
  Object.entries({
    answer: renderVerdictView,
    operators: renderOperatorsView,
    operator: renderOperatorView,
    tensor: renderTensorView,
    summaries: renderSummariesView,
    hits: renderHitsView,
  }),
);
const TABS = Object.entries({
  answer: "Verdict",
  ...(!isReport && { operators: "Operators", summaries: "Summaries", hits: "Hits" }),
});
const SHORTCUT_DESCRIPTIONS = [
  ["1 2 3 4", "Verdict, operators, summaries, hits"],
  ["c", "Open the culprit"],
  ["/", "Search"],
  ["j k", "Next and previous row or operator"],
  ["[ ]", "Previous and next page of rows"],
  ["i o", "An operator's first input and output"],
  ["arrows", "Move within a tensor"],
  ["w n l", "Go to the largest difference, first NaN or Inf, or largest magnitude"],
  ["t", "Toggle the theme"],
  ["Esc", "Unfocus the input field"],
];
const POLL_INTERVAL_MS = 1000;
const DEBUGGER_POLL_INTERVAL_MS = 250;
const PRERENDER_TIMEOUT_MS = 1500;

const getElement = (id) => document.getElementById(id);
let state, currentPageKey, pollTimer;
let viewShortcuts = {};
/** The id of the latest `renderCurrentView` call. Earlier calls discard their results. */
let latestRenderId = 0;
let isNavigating = false;

/** Call `replaceContent`, then restore the focus, text and selection of the input with the same `data-focus-key`. */
function replacePreservingFocus(container, replaceContent) {
  const activeElement = container.contains(document.activeElement) ? document.activeElement : null;
  const isTextInput = activeElement?.matches("input[type=search], input:not([type]), input[data-focus-key=step]");
  const { value, selectionStart, selectionEnd } = activeElement ?? {};
  replaceContent();
  const focusKey = activeElement?.dataset.focusKey;
  const replacement = focusKey && container.querySelector(`[data-focus-key="${CSS.escape(focusKey)}"]`);
  if (replacement && isTextInput) replacement.value = value;
  replacement?.focus?.({ preventScroll: true });
  if (replacement && isTextInput && selectionStart !== null)
    replacement.setSelectionRange(selectionStart, selectionEnd);
}

function renderHeader(view) {
  const renderRunName = (run) => [
    run.name,
    run.state !== "complete" && [" ", createElement("span.badge", {}, run.state)],
  ];
  const { reference, run } = state;
  const referenceLabel = reference && [
    renderRunName(reference),
    reference.name !== "reference" && " (reference)",
    " against ",
  ];
  getElement("runs").replaceChildren(...flattenChildren([referenceLabel, renderRunName(run)]));
  const currentTab = { operator: "operators", tensor: "operators" }[view] ?? view;
  getElement("tabs").replaceChildren(
    ...TABS.map(([name, label]) =>
      createElement("a", { href: buildUrl(name), "aria-current": name === currentTab && "page" }, label),
    ),
  );
}

/** Render the charts of `page` while it is hidden, so that updates of a live run do not flicker. */
async function prerenderPage(page) {
  page.classList.add("prerendering");
  getElement("main").append(page);
  const deadline = Date.now() + PRERENDER_TIMEOUT_MS;
  while (page.querySelector("[aria-busy]") && Date.now() < deadline)
    await new Promise((resolve) => setTimeout(resolve, 30));
}

/**
 * Return the view, or an error page. If an update fails, as when `--last` has deleted the displayed step, return the
 * visible page as `stalePage`.
 */
async function buildView(view, query, isUpdate) {
  try {
    return await (VIEW_RENDERERS.get(view) ?? renderVerdictView)(query, state);
  } catch (error) {
    const visiblePage = getElement("main").querySelector(".page:not(.prerendering, .failed)");
    if (isUpdate && visiblePage) return { stalePage: visiblePage, error };
    const backLink = createElement("a", { href: buildUrl("answer") }, "Back to the verdict");
    return { title: "Error", error, content: [createCard("", renderError(error), backLink)] };
  }
}

function markPageStale({ stalePage, error }) {
  stalePage.querySelector(".stale")?.remove();
  stalePage.prepend(
    createElement(
      "section.stale.muted",
      { role: "status" },
      `This page is out of date and cannot be refreshed: ${error.message}`,
    ),
  );
  getElement("main").removeAttribute("aria-busy");
}

/** Render the view that the URL names. `isUpdate` means that the run changed and the URL did not. */
async function renderCurrentView(isUpdate = false) {
  const { view, query } = parseLocation();
  const renderId = ++latestRenderId;
  const main = getElement("main");
  isNavigating = !isUpdate;
  main.setAttribute("aria-busy", "true");
  main.classList.toggle("navigating", !isUpdate);
  renderHeader(view);
  const pageKey = [view, query.id, query.side, query.rank].join();
  const builtView = await buildView(view, query, isUpdate && pageKey === currentPageKey);
  if (builtView.stalePage) return renderId === latestRenderId && markPageStale(builtView);
  const page = createElement(builtView.error ? "div.page.failed" : "div.page", {}, builtView.content);
  if (renderId === latestRenderId && (isUpdate || (builtView.shouldPrerender && pageKey === currentPageKey)))
    await prerenderPage(page);
  if (renderId !== latestRenderId) return page.remove();
  const scrollOffset = scrollY;
  // Keep the height while deferred content loads, so that the scroll position is preserved.
  main.style.minHeight = pageKey === currentPageKey ? `${main.offsetHeight}px` : "";
  page.classList.remove("prerendering");
  replacePreservingFocus(main, () => main.replaceChildren(page));
  scrollTo(0, pageKey === currentPageKey ? scrollOffset : 0);
  [currentPageKey, viewShortcuts, isNavigating] = [pageKey, builtView.shortcuts ?? {}, false];
  document.title = `${builtView.title} · opscope`;
  main.removeAttribute("aria-busy");
  main.classList.remove("navigating");
  releaseDetachedCharts();
}

/** Fetch the server's state, update the page if it changed, and schedule the next poll. */
async function pollState(hasEnded = false) {
  clearTimeout(pollTimer);
  if (hasEnded) return;
  const previousState = state;
  try {
    state = await fetchRoute("state");
  } catch (error) {
    getElement("runs").replaceChildren(renderError(error));
    return;
  }
  const debuggerState = state.debugger;
  const hasStopped =
    debuggerState?.stop && (debuggerState.stops !== previousState?.debugger.stops || !previousState.debugger.stop);
  if (debuggerState && JSON.stringify(debuggerState) !== JSON.stringify(previousState?.debugger)) {
    replacePreservingFocus(getElement("debugger"), () =>
      getElement("debugger").replaceChildren(...renderDebuggerBar(debuggerState, state.ranks[0], pollState)),
    );
  }
  if (state.version !== previousState?.version) clearResponseCache();
  const shouldOpenStop = hasStopped && previousState && debuggerState.stop.op !== null;
  const stopUrl = shouldOpenStop && buildUrl("operator", { id: debuggerState.stop.op, rank: state.ranks[0] });
  if (stopUrl && stopUrl !== location.hash) navigate(stopUrl);
  else if (state.version !== previousState?.version) await renderCurrentView(!!previousState);
  clearTimeout(pollTimer);
  if (!isReport) pollTimer = setTimeout(pollState, debuggerState ? DEBUGGER_POLL_INTERVAL_MS : POLL_INTERVAL_MS);
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  if (state) renderCurrentView();
}

/** Store `newTheme` if given, or else return the stored theme. A sandboxed frame or a file may have no storage. */
function accessStoredTheme(newTheme) {
  try {
    return newTheme ? localStorage.setItem("opscope-theme", newTheme) : localStorage.getItem("opscope-theme");
  } catch {
    return null;
  }
}

function toggleTheme() {
  const theme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  accessStoredTheme(theme);
  setTheme(theme);
}

async function openCulprit() {
  const url = getCulpritTarget(await fetchRoute("answer"))?.url;
  if (url) navigate(url);
}

function focusSearch() {
  if (getElement("search")) getElement("search").focus();
  else if (!isReport) navigate(buildUrl("operators"));
}

const GLOBAL_SHORTCUTS = {
  ...Object.fromEntries(TABS.map(([name], index) => [index + 1, () => navigate(buildUrl(name))])),
  c: openCulprit,
  t: toggleTheme,
  "/": focusSearch,
  "?": () => getElement("shortcuts").showModal(),
};

addEventListener("keydown", (event) => {
  if (event.target.matches("input:not([type=checkbox], [type=range]), select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const action = viewShortcuts[event.key] ?? GLOBAL_SHORTCUTS[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || getElement("shortcuts").open) return;
  event.preventDefault();
  if (!isNavigating || event.key in GLOBAL_SHORTCUTS) action();
});
addEventListener("hashchange", () => state && renderCurrentView());
getElement("theme").addEventListener("click", toggleTheme);
getElement("help").addEventListener("click", GLOBAL_SHORTCUTS["?"]);
const renderKeyLabels = (keys) => keys.split(" ").map((key) => [createElement("kbd", {}, key), " "]);
getElement("shortcuts").append(
  createElement("h2", {}, "Keyboard shortcuts"),
  createDefinitionList(SHORTCUT_DESCRIPTIONS.map(([keys, text]) => [renderKeyLabels(keys), text])),
);
getElement("shortcuts").addEventListener("click", () => getElement("shortcuts").close());
setTheme(accessStoredTheme() ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
pollState();
