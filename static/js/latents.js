// The latent map's page: colouring, choosing a step, and distance from the training data over time.
import { drawChart } from "./charts.js";
import { LatentCanvas } from "./latent_canvas.js";
import { quantile } from "./numbers.js";
import { element, fetchOk, getParam, seriesColour, setParam, swatch } from "./page.js";

const OUTCOMES = {
  success: { name: "● success", colour: "var(--good)" },
  failure: { name: "✕ failure", colour: "var(--bad)", dash: "dash" },
  error: { name: "✕ error", colour: "var(--warn)", dash: "dot" },
};
const TIME_SHADES = 16;
const timeColour = (share) => `hsl(${235 - (205 * Math.round(share * TIME_SHADES)) / TIME_SHADES} 70% 52%)`;

const root = document.querySelector("[data-latents]");
const option = (name) => root.querySelector(`[data-option=${name}]`);
const [canvas, tooltip] = [root.querySelector("canvas"), root.querySelector(".tooltip")];
const data = await (await fetchOk(root.dataset.latents)).json();
const tasks = [...new Set(data.episodes.map((episode) => episode.task))].sort();
const map = new LatentCanvas(canvas);
let chosen = null;

const shown = () => data.episodes.filter((episode) => ["", episode.task].includes(option("task").value));
const outcomeOf = (episode) => OUTCOMES[episode.outcome] ?? { name: "✕ unjudged", colour: "var(--muted)" };
const groupOf = {
  outcome: outcomeOf,
  time: outcomeOf, // for the chart, whose own axis is time
  task: (episode) => ({ name: episode.task, colour: seriesColour(tasks.indexOf(episode.task)) }),
  run: (episode) => data.runs[episode.run_id],
};

function groups() {
  const group = groupOf[option("colour").value];
  const byName = Map.groupBy(shown(), (episode) => group(episode).name);
  return [...byName.values()].map((episodes) => ({ ...group(episodes[0]), episodes }));
}

function drawMap() {
  const mode = option("colour").value;
  const training = option("training")?.checked ? data.training : null;
  const colourOf = (episode, place) =>
    mode === "time" ? timeColour(episode.steps[place] / (episode.steps.at(-1) || 1)) : groupOf[mode](episode).colour;
  map.draw({ episodes: shown(), training, colourOf, chosen });
  const times = ["start", "middle", "end"].map((name, place) => ({ name, colour: timeColour(place / 2) }));
  const entries = (mode === "time" ? times : groups()).map(({ name, colour }) => {
    const entry = element("span", {}, mode === "outcome" ? "" : swatch(colour), name);
    if (mode === "outcome") entry.style.color = colour;
    return entry;
  });
  const notes = [mode !== "outcome" && "● success, ✕ otherwise", training && "grey: training data"].filter(Boolean);
  root.querySelector(".map-legend").replaceChildren(...entries, ...notes.map((note) => element("span", { className: "muted" }, note)));
}

function drawNovelty() {
  const node = root.querySelector("[data-novelty]");
  if (!node || !window.Plotly || !data.episodes[0]?.novelty) return;
  const series = groups().map(({ episodes, ...style }) => {
    const byStep = new Map();
    for (const { steps, novelty } of episodes) {
      steps.forEach((step, place) => (byStep.get(step) ?? byStep.set(step, []).get(step)).push(novelty[place]));
    }
    const x = [...byStep.keys()].sort((a, b) => a - b);
    const sorted = x.map((step) => byStep.get(step).sort((a, b) => a - b));
    const at = (share) => sorted.map((values) => quantile(values, share));
    return { ...style, name: style.name.replace(/^[●✕] /, ""), x, y: at(0.5), band: [at(0.25), at(0.75)] };
  });
  if (chosen) series.push({ name: "chosen episode", colour: "var(--text)", x: chosen.episode.steps, y: chosen.episode.novelty });
  drawChart(node, { series, rule: 1 });
}

function draw() {
  drawMap();
  drawNovelty();
}

async function choose(moment) {
  chosen = moment;
  const [episode, step] = [moment.episode.id, moment.episode.steps[moment.place]];
  setParam("episode", episode);
  setParam("step", step);
  draw();
  const panel = await (await fetchOk(`${root.dataset.neighbours}?episode=${episode}&step=${step}`)).text();
  if (chosen === moment) document.querySelector("#neighbours").innerHTML = panel; // escaped by the server
}

canvas.addEventListener("click", ({ offsetX, offsetY }) => {
  const moment = map.nearest(offsetX, offsetY);
  if (moment) choose(moment);
});
canvas.addEventListener("dblclick", () => document.querySelector("#neighbours a")?.click());
canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  const moment = map.nearest(offsetX, offsetY);
  tooltip.hidden = !moment;
  canvas.style.cursor = moment ? "pointer" : "";
  if (!moment) return;
  const { task, index, outcome, steps } = moment.episode;
  tooltip.textContent = `${task} #${index} · step ${steps[moment.place]} · ${outcome}`;
  tooltip.style.left = `${Math.max(0, Math.min(offsetX + 12, canvas.clientWidth - tooltip.offsetWidth))}px`;
  tooltip.style.top = `${offsetY - 28}px`;
});
canvas.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  if (!move) return;
  event.preventDefault();
  const episodes = shown();
  const episode = episodes.at((Math.max(episodes.indexOf(chosen?.episode), 0) + move[0]) % episodes.length);
  choose({ episode, place: Math.min(Math.max((chosen?.place ?? 0) + move[1], 0), episode.steps.length - 1) });
});

option("task").append(...tasks.map((task) => new Option(task)));
for (const control of root.querySelectorAll("[data-option]")) {
  const { option: name } = control.dataset;
  if (control.type === "checkbox") control.checked = getParam(name) !== "no";
  else control.selectedIndex = Math.max([...control.options].findIndex(({ value }) => value === getParam(name)), 0);
  control.addEventListener("change", () => {
    setParam(name, control.type !== "checkbox" ? control.value : control.checked ? "" : "no");
    draw();
  });
}
addEventListener("themechange", draw);
addEventListener("resize", drawMap);

const linked = data.episodes.find((episode) => episode.id === Number(getParam("episode")));
if (linked) choose({ episode: linked, place: Math.max(linked.steps.findLastIndex((step) => step <= Number(getParam("step"))), 0) });
else draw();
root.dataset.drawn = "";
// Plotly takes a second to load, so it comes after the map has been painted.
if (root.querySelector("[data-novelty]")) {
  requestAnimationFrame(() => setTimeout(() => document.head.append(element("script", { src: root.dataset.plotly, onload: drawNovelty }))));
}
