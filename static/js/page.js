// Small helpers that the pages' scripts share.

export const getParam = (name) => new URLSearchParams(location.search).get(name);

/** Keeps state in the address without adding to the history. An empty value removes the parameter. */
export function setParam(name, value) {
  const url = new URL(location);
  if (value === "" || value === null) url.searchParams.delete(name);
  else url.searchParams.set(name, value);
  history.replaceState(null, "", url);
}

/** Children are nodes or strings, and strings always stay text. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function swatch(colour) {
  const node = element("i", { className: "swatch" });
  node.style.background = colour;
  return node;
}

/** Canvas and Plotly need a colour such as var(--series-3) as a plain value, for the current theme. */
export function resolveColour(colour) {
  const name = colour.match(/^var\((.+)\)$/)?.[1];
  if (!name) return colour;
  const [light, dark = light] = getComputedStyle(document.documentElement).getPropertyValue(name).match(/#\w+/g) ?? [];
  return document.documentElement.dataset.theme === "dark" ? dark : light;
}

// In an order that keeps neighbours easy to tell apart.
const SERIES_ORDER = [2, 3, 4, 1, 0, 6, 5, 8, 9, 7];
export const seriesColour = (place) => `var(--series-${SERIES_ORDER[place % SERIES_ORDER.length]})`;

/** Whether a key press belongs to a text box or the browser, and not to our shortcuts. */
export function isTyping(event) {
  const inField = event.target.matches("textarea, select, input:not([type=checkbox], [type=range])");
  return inField || event.ctrlKey || event.metaKey || event.altKey;
}

export async function fetchOk(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url} answered ${response.status}`);
  return response;
}
