// Ties the transport, the keys and the plots to one Player.
import { fixed } from "./numbers.js";
import { element, getParam, isTyping, setParam } from "./page.js";
import { Player } from "./player.js";
import { buildTracks } from "./tracks.js";

const root = document.querySelector("[data-viewer]");
const find = (selector) => root.querySelector(selector);
const timeline = JSON.parse(document.querySelector("#timeline").textContent);
const player = new Player([...root.querySelectorAll("video")], timeline);
const tracks = buildTracks(timeline);
const [scrubber, speed] = [find("[data-scrubber]"), find("[data-speed]")];

function changeSpeed(notches) {
  speed.selectedIndex = Math.min(Math.max(speed.selectedIndex + notches, 0), speed.length - 1);
  player.speed = Number(speed.value);
  localStorage.setItem("speed", speed.value);
}

async function copyLink() {
  player.pause();
  setParam("step", player.step);
  const button = find("[data-do=copyLink]");
  // The clipboard needs a secure page and permission. The address bar holds the link either way.
  const copied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Copy it from the address bar";
  setTimeout(() => (button.textContent = "Copy link"), 2500);
}

const commands = {
  toggle: () => player.toggle(),
  nextFrame: () => player.nextFrame(),
  previousFrame: () => player.previousFrame(),
  copyLink,
};
const keys = {
  " ": commands.toggle,
  ArrowRight: commands.nextFrame,
  ArrowLeft: commands.previousFrame,
  ".": () => player.pause(player.step + 1),
  ",": () => player.pause(player.step - 1),
  Home: () => player.pause(0),
  End: () => player.pause(timeline.steps),
  "+": () => changeSpeed(1),
  "=": () => changeSpeed(1),
  "-": () => changeSpeed(-1),
  c: copyLink,
};

let addressTimer;
player.addEventListener("change", () => {
  const { step, playing } = player;
  scrubber.value = step;
  root.style.setProperty("--cursor", `${(100 * step) / Math.max(timeline.steps, 1)}%`);
  find("[data-position]").textContent = `Step ${step} of ${timeline.steps} · ${fixed(step * timeline.dt, 2)} s`;
  find("[data-do=toggle]").textContent = playing ? "Pause" : "Play";
  for (const track of tracks) track.update?.(step);
  for (const input of document.querySelectorAll("[data-current-step]")) input.value = step;
  clearTimeout(addressTimer); // browsers limit how often the address may change
  if (!playing) addressTimer = setTimeout(() => setParam("step", step || ""), 150);
});

root.addEventListener("click", ({ target, detail }) => {
  if (!target.dataset.seek) return (target.matches("video") ? commands.toggle : commands[target.dataset.do])?.();
  player.pause(Number(target.dataset.seek));
  if (detail) target.blur(); // after a click with the mouse, the space bar still plays
});
for (const type of ["pointerdown", "pointermove"]) {
  root.addEventListener(type, ({ target, buttons, clientX }) => {
    const box = target.closest(".strip")?.getBoundingClientRect();
    if (box && buttons === 1 && !target.dataset.seek) player.pause(((clientX - box.left) / box.width) * timeline.steps);
  });
}
addEventListener("keydown", (event) => {
  if (!keys[event.key] || isTyping(event) || (event.key === " " && event.target.matches("button, summary"))) return;
  event.preventDefault();
  keys[event.key]();
});
scrubber.addEventListener("input", () => player.pause(Number(scrubber.value)));
speed.addEventListener("change", () => changeSpeed(0));
for (const video of player.videos) {
  const explain = () => root.before(element("p", { className: "notice bad" }, `The ${video.ariaLabel}'s video could not be loaded.`));
  if (video.error) explain();
  video.addEventListener("error", explain);
}

find(".plots")?.append(...tracks.map((track) => track.node));
scrubber.max = timeline.steps;
speed.value = localStorage.getItem("speed") ?? speed.value;
changeSpeed(0);
player.seek(Number(getParam("step")) || 0);
