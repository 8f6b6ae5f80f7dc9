"use strict";
// The report, and helpers for the other scripts. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const figures = JSON.parse(byId("figures").textContent); // as text: no script rounds a figure
const bytes = (count) => figures.sizes[count];

function filled(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(key, value);
    else if (value !== undefined) element.setAttribute(key, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const line = (kind, x1, y1, x2, y2, style) => svg("line", { class: kind, x1, y1, x2, y2, style });
const label = (text, x, y, anchor = "start", more = {}) =>
  svg("text", { x, y, "text-anchor": anchor, ...more }, text);

const tone = (colour) => `--tone: var(--${colour})`;
const nthColour = (index) => `c${index % 8}`;
const chip = (text, colour) => html("span", { class: "chip", style: tone(colour) }, text);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const grouped = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Asks the graph to show the node of this name. */
const showLayer = (name) => dispatchEvent(new CustomEvent("layer", { detail: name }));

/** Calls `draw` once the page has loaded, by when Back has put the old values into the controls. */
const whenRestored = (draw) => addEventListener("pageshow", (event) => event.persisted || draw());

/** Calls `draw` with the element's width, now and whenever that changes. */
function whenResized(element, draw) {
  let width = element.clientWidth;
  draw(width);
  addEventListener("resize", () => {
    if (element.clientWidth !== width) draw((width = element.clientWidth));
  });
}

{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const darken = (dark) => {
    document.documentElement.classList.toggle("dark", dark);
    byId("theme").setAttribute("aria-pressed", dark);
  };
  darken(system.matches);
  system.addEventListener("change", () => darken(system.matches));
  byId("theme").addEventListener("click", (event) => darken(event.target.ariaPressed !== "true"));
}
