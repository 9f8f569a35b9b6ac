// Training curves and delay sweeps, kept up to date while their runs are live.
import { drawChart } from "./charts.js";
import { element, fetchOk, getParam, setParam } from "./page.js";

const POLL_MS = 3000;
const PAGE_SIZE = 12; // as in webapp/metric_charts.py
const root = document.querySelector("[data-curves]");
const [grid, slider, search] = [".charts", "[data-smoothing]", "[data-metric]"].map((selector) => root.querySelector(selector));
const showMore = element("button", { type: "button", className: "more-charts", hidden: true });
const nodes = new Map(); // title → chart
let [charts, limit, latestRequest, timer] = [[], PAGE_SIZE, 0, undefined];

function draw() {
  grid.querySelector(".empty")?.remove();
  const empty = search?.value ? "No metric has this in its name." : (root.dataset.empty ?? "Curves appear once training has taken its first steps.");
  if (!charts.length) grid.append(element("div", { className: "empty" }, element("p", {}, empty)));
  for (const [title, node] of nodes) {
    if (charts.some((chart) => chart.title === title)) continue;
    Plotly.purge(node);
    node.parentElement.remove();
    nodes.delete(title);
  }
  charts.forEach((chart, place) => {
    if (!nodes.has(chart.title)) {
      nodes.set(chart.title, element("div", { className: "chart" }));
      grid.append(element("div", { className: "panel" }, element("h3", {}, chart.title), nodes.get(chart.title)));
    }
    nodes.get(chart.title).parentElement.style.order = place;
  });
  for (const chart of charts) drawChart(nodes.get(chart.title), chart, Number(slider?.value ?? 0));
}

function address() {
  const url = new URL(root.dataset.curves, location);
  if (search?.value) url.searchParams.set("metric", search.value);
  if (limit > PAGE_SIZE) url.searchParams.set("limit", limit);
  return url;
}

async function refresh() {
  clearTimeout(timer);
  const [request, began] = [++latestRequest, performance.now()];
  let live = true; // after a failed request too, so that the page recovers with the server
  try {
    if (document.hidden && charts.length) return;
    const answer = await (await fetchOk(address())).json();
    if (request !== latestRequest) return;
    ({ charts, live } = answer);
    if (search) search.hidden = !answer.many && !search.value;
    showMore.hidden = !answer.more;
    showMore.textContent = `Show more (${answer.more?.toLocaleString("en")} left)`;
    draw();
  } finally {
    // Long curves are asked for less often, so that open pages do not keep the server busy.
    if (live && request === latestRequest) timer = setTimeout(refresh, Math.max(POLL_MS, 5 * (performance.now() - began)));
  }
}

if (slider) {
  slider.value = getParam("smoothing") ?? slider.value;
  slider.addEventListener("input", draw);
  slider.addEventListener("change", () => setParam("smoothing", slider.value));
}
if (search) {
  search.value = getParam("metric") ?? "";
  search.addEventListener("input", () => {
    setParam("metric", search.value);
    limit = PAGE_SIZE;
    clearTimeout(timer);
    timer = setTimeout(refresh, 200);
  });
}
showMore.addEventListener("click", () => {
  limit += PAGE_SIZE;
  refresh();
});
grid.after(showMore);
addEventListener("themechange", draw);
refresh();
