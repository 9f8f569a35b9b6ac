// Keeps the preview's account of the joined keys and of the prompt in step with its form.
const form = document.querySelector("form.preview");
const guessed = JSON.parse(document.getElementById("guessed-states").textContent);

const boxes = (name) => [...form.querySelectorAll(`input[type=checkbox][name=${name}]`)];
const placeOf = (box) => box.nextElementSibling;
const rank = (box) => (/^\d+$/.test(placeOf(box).value.trim()) ? Number(placeOf(box).value) : Number.MAX_VALUE);
const ticked = (name) => boxes(name).filter((box) => box.checked).sort((a, b) => rank(a) - rank(b));
const keysOf = (name) => ticked(name).map((box) => box.value);
const guessedState = () => (boxes("cameras").some((box) => box.checked) ? guessed.withCameras : guessed.withoutCameras);
const element = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });

function setOrder(name, keys) {
  for (const box of boxes(name)) {
    box.checked = keys.includes(box.value);
    placeOf(box).value = box.checked ? keys.indexOf(box.value) + 1 : "";
  }
}

/** A key takes the place that was typed for it, and the others make room. */
function move(box) {
  const keys = ticked(box.name).filter((other) => other !== box).map((other) => other.value);
  if (box.checked) keys.splice(Math.max(rank(box) - 1, 0), 0, box.value);
  setOrder(box.name, keys);
}

/** What the form says of a parameter. A typed prompt also answers where the prompt is from. */
function answer(name) {
  if (boxes(name).length) return String(name === "action" || name === "state" ? keysOf(name) : new FormData(form).getAll(name));
  return String([form.elements[name]?.value, name === "prompt_key" && form.elements.prompt.value]);
}

const questions = [...form.querySelectorAll("[id^=ask-]")].map((notice) => {
  const name = notice.id.slice("ask-".length);
  return { notice, name, asked: answer(name) };
});

function show() {
  for (const { notice, name, asked } of questions) {
    // A state that only followed the cameras is still a guess.
    const changed = answer(name) !== asked && !(name === "state" && answer(name) === String(guessedState()));
    notice.classList.toggle("answered", changed);
    notice.classList.toggle("warn", !changed);
  }
  for (const line of form.querySelectorAll("[data-joined]")) {
    const parts = ticked(line.dataset.joined).map((box) => [box.value, Number(box.closest("tr").dataset.size)]);
    const total = parts.reduce((sum, [, size]) => sum + size, 0);
    const sum = parts.length ? `= ${total} value${total === 1 ? "" : "s"}` : "No key";
    line.replaceChildren(...parts.map(([key, size]) => element("code", `${key} (${size})`)), element("span", sum, "muted"));
    for (const box of boxes(line.dataset.joined)) placeOf(box).disabled = !box.checked;
  }
  for (const key of form.querySelectorAll("[data-prompts] dt")) {
    key.classList.toggle("chosen", key.textContent === form.elements.prompt_key.value);
  }
}

let lastGuess = guessedState();
form.addEventListener("change", ({ target }) => {
  if (target.name === "cameras") {
    // Without cameras the objects belong in the state, unless the user has chosen one.
    if (String(keysOf("state")) === String(lastGuess)) setOrder("state", guessedState());
    lastGuess = guessedState();
  } else if (target.closest(".vectors")) {
    move(target.type === "checkbox" ? target : target.previousElementSibling);
  }
  show();
});
// Not only on leaving a field: a question that shrinks then would move the button from under the click.
form.addEventListener("input", ({ target }) => target.closest(".fields") && show());
// Enter in a number would start the import before the new order has been seen.
form.querySelector(".vectors").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches(".place")) {
    event.preventDefault();
    move(event.target.previousElementSibling);
    show();
  }
});
show();
