// DOM construction. Elements are never built from HTML strings, so text from a run cannot inject markup.

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

/** Flatten `children` and remove falsy entries other than 0. */
export const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Create an element from a `selector` such as "a.muted". Attributes named `on...` become event listeners. */
export function createElement(selector, attributes, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = populateElement(document.createElement(tag), attributes, children);
  element.classList.add(...classNames);
  return element;
}

export const createSvgElement = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const createCard = (title, ...children) =>
  createElement("section", {}, title && createElement("h2", {}, title), children);

export const createDefinitionList = (rows) =>
  createElement(
    "dl",
    {},
    rows.map(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );

/** Return the keys of `conditions` whose values are truthy as a class attribute, or null if there are none. */
export const joinClassNames = (conditions) =>
  Object.keys(conditions)
    .filter((name) => conditions[name])
    .join(" ") || null;

export const renderError = (error) => createElement("p.error-message.wrap", { role: "alert" }, error.message);

/** Return a placeholder that is filled when `loadContent` resolves, so that it does not delay the rest of the view. */
export function renderDeferred(loadContent, height = 0) {
  const container = createElement("div", { "aria-busy": "true" }, createElement("p.loading", {}, "Loading…"));
  container.style.minHeight = `${height}px`;
  loadContent()
    .catch(renderError)
    .then((content) => {
      container.replaceChildren(...flattenChildren([content]));
      container.removeAttribute("aria-busy");
    });
  return container;
}

/** Create a `select` element from `options`, a list of [value, text] pairs. */
export function createSelect(label, options, selectedValue, onchange) {
  const items = options.map(([value, text]) =>
    createElement("option", { value, selected: String(value) === String(selectedValue ?? "") }, text),
  );
  return createElement(
    "select",
    { "aria-label": label, "data-focus-key": label, onchange: (event) => onchange(event.target.value) },
    items,
  );
}
