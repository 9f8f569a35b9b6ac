// The plots under an episode's videos. All span the same steps, so one cursor runs through them.
import { fixed } from "./numbers.js";
import { element, resolveColour, seriesColour, swatch } from "./page.js";

const SVG = "http://www.w3.org/2000/svg";
const MOST_READOUTS = 8;
const MOST_NAMED_EVENTS = 24;

function drawing(steps, paths) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 0 ${Math.max(steps, 1)} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const [commands, colour] of paths) {
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("d", commands);
    path.style.stroke = colour;
  }
  return svg;
}

function track(title, labels, picture, tall = true) {
  const strip = element("div", { className: tall ? "strip tall" : "strip" }, picture);
  const node = element("div", { className: "track" }, element("div", { className: "label" }, title, ...labels), strip);
  node.dataset.track = title;
  return node;
}

function linesTrack({ title, names, lines, colours, floor = Infinity, digits = 2 }, steps) {
  const colour = (place) => colours?.[place] ?? seriesColour(place);
  const values = lines.flat().filter((value) => value !== null);
  const low = values.reduce((a, b) => Math.min(a, b), floor);
  const span = values.reduce((a, b) => Math.max(a, b), -Infinity) - low || 1;
  const paths = lines.map((line, place) => {
    const points = line.map((value, step) =>
      value === null ? "" : `${step && line[step - 1] !== null ? "L" : "M"}${step} ${0.96 - (0.92 * (value - low)) / span}`);
    return [points.join(""), colour(place)];
  });
  const readouts = names.slice(0, MOST_READOUTS).map(() => element("output"));
  const labels = readouts.map((readout, place) =>
    element("div", {}, swatch(colour(place)), element("span", { className: "title" }, names[place]), readout));
  const update = (step) => readouts.forEach((readout, place) => (readout.value = Number.isFinite(lines[place][step]) ? fixed(lines[place][step], digits) : "–"));
  return { node: track(title, labels, drawing(steps, paths)), update };
}

function marksTrack(title, marks, colour, steps) {
  return { node: track(title, [], drawing(steps, [[marks.map((step) => `M${step} 0V1`).join(""), colour]]), false) };
}

/** A mark on the strip for every event, and below it their names, since marks that lie close leave no room for text. */
function eventsTrack({ title, marks }, steps) {
  const button = ({ step, name, kind }, className, ...text) => {
    const said = `${name} at step ${step}`;
    const node = element("button", { className: `${className} ${kind}`, title: said, ariaLabel: said }, ...text);
    node.dataset.seek = step;
    return node;
  };
  const pins = marks.map((mark) => {
    const node = button(mark, "event", { cause: "✕", stage: "◆" }[mark.kind] ?? "◇");
    node.style.left = `${(100 * mark.step) / Math.max(steps, 1)}%`;
    return node;
  });
  const listed = (mark, place) => place < MOST_NAMED_EVENTS || mark.kind === "cause";
  pins.forEach((pin, place) => listed(marks[place], place) && Object.assign(pin, { tabIndex: -1, ariaHidden: "true" }));
  const names = marks.filter(listed).map((mark) => button(mark, "", `${mark.kind === "cause" ? "✕ " : ""}${mark.name} at`, element("strong", {}, String(mark.step))));
  const node = track(title, [], element("div", {}, ...pins), false);
  node.append(element("div", { className: "events" }, ...names));
  return { node, update: (step) => names.forEach((name) => name.classList.toggle("past", name.dataset.seek <= step)) };
}

function promptsTrack(prompts, steps) {
  const spans = prompts.map(([start, text], place) => {
    const span = element("span", { className: "title", title: text }, text);
    span.style.width = `${(100 * ((prompts[place + 1]?.[0] ?? steps) - start)) / Math.max(steps, 1)}%`;
    return span;
  });
  spans[0].style.marginLeft = `${(100 * prompts[0][0]) / Math.max(steps, 1)}%`;
  return { node: track("Prompt", [], element("div", { className: "spans" }, ...spans), false) };
}

function latentTrack(latents, steps) {
  const canvas = element("canvas", { width: Math.min(Math.max(steps, 1), 4096), height: latents.columns[0].length });
  const paint = () => {
    const context = canvas.getContext("2d");
    const x = (step) => Math.round((step / Math.max(steps, 1)) * canvas.width);
    context.clearRect(0, 0, canvas.width, canvas.height);
    context.fillStyle = resolveColour("var(--accent)");
    latents.columns.forEach((column, place) => {
      const left = x(latents.steps[place]);
      column.forEach((value, row) => {
        context.globalAlpha = value;
        context.fillRect(left, row, x(latents.steps[place + 1] ?? steps) - left, 1);
      });
    });
  };
  paint();
  addEventListener("themechange", paint);
  const note = element("div", {}, `the ${canvas.height} of ${latents.width} values that move most`);
  return { node: track("Latent", [note], canvas) };
}

/** Returns tracks as {node, update(step)?}. */
export function buildTracks({ steps, plots, events = [], distances = [], newChunks, modelCalls, prompts, goalMet, latents }) {
  return [
    ...events.map((each) => eventsTrack(each, steps)),
    ...distances.map((plot) => linesTrack(plot, steps)),
    prompts?.length && promptsTrack(prompts, steps),
    modelCalls?.length && marksTrack("Model calls", modelCalls, "var(--muted)", steps),
    newChunks?.length && marksTrack("New chunks", newChunks, "var(--muted)", steps),
    goalMet?.length && marksTrack("Goal met", goalMet, "var(--good)", steps),
    ...plots.map((plot) => linesTrack(plot, steps)),
    latents && latentTrack(latents, steps),
  ].filter(Boolean);
}
