// Training curves and delay sweeps, kept up to date while their runs are live.
import { drawChart } from "./charts.js";
import { element, fetchOk, getParam, setParam } from "./page.js";

const POLL_MS = 3000;
const root = document.querySelector("[data-curves]");
const [grid, slider] = [root.querySelector(".charts"), root.querySelector("[data-smoothing]")];
const nodes = new Map(); // title → chart
let charts = [];

function draw() {
  grid.querySelector(".empty")?.remove();
  if (!charts.length) grid.append(element("div", { className: "empty" }, element("p", {}, root.dataset.empty ?? "Curves appear once training has taken its first steps.")));
  charts.forEach((chart, place) => {
    if (!nodes.has(chart.title)) {
      nodes.set(chart.title, element("div", { className: "chart" }));
      grid.append(element("div", { className: "panel" }, element("h3", {}, chart.title), nodes.get(chart.title)));
    }
    nodes.get(chart.title).parentElement.style.order = place;
  });
  for (const chart of charts) drawChart(nodes.get(chart.title), chart, Number(slider?.value ?? 0));
}

async function refresh() {
  let live = true; // after a failed request too, so that the page recovers with the server
  try {
    if (document.hidden && charts.length) return;
    ({ charts, live } = await (await fetchOk(root.dataset.curves)).json());
    draw();
  } finally {
    if (live) setTimeout(refresh, POLL_MS);
  }
}

if (slider) {
  slider.value = getParam("smoothing") ?? slider.value;
  slider.addEventListener("input", draw);
  slider.addEventListener("change", () => setParam("smoothing", slider.value));
}
addEventListener("themechange", draw);
refresh();
