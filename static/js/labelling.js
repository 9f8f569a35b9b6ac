// Labels a failure with one key or click, without leaving the page.
import { element, isTyping } from "./page.js";

const find = (selector) => document.querySelector(`[data-labelling] ${selector}`);
const choice = (label) => find(`[data-label="${CSS.escape(label)}"]`);
const NOT_SAVED = {
  401: "Your session has ended, so this was not saved. Reload the page to sign in.",
  403: "This was not saved. Your role or your session has changed, so reload the page.",
  404: "The episode has been deleted.",
};

let queue = Promise.resolve(true); // resolves to whether everything that was pressed has been saved
let waiting = 0;

function complain(status) {
  const textContent = NOT_SAVED[status] ?? "Rollyard is not answering, so this may not have been saved. Try again.";
  Object.assign(find("[data-problem]"), { textContent, hidden: false });
  return false;
}

async function send(form, button) {
  const request = { method: "POST", body: new FormData(form, button), headers: { "HX-Request": "true" }, keepalive: true };
  let response, innerHTML;
  try {
    response = await fetch(form.action, request);
    innerHTML = await response.text();
  } catch {
    return complain();
  }
  if (!response.ok && response.status !== 422) return complain(response.status);
  const panel = element("template", { innerHTML }).content.firstElementChild;
  const focused = document.activeElement.dataset.label;
  if (button && find("details").open) panel.querySelector("details").replaceWith(find("details")); // it may hold typed names
  document.querySelector("[data-labelling]").replaceWith(panel);
  if (focused) choice(focused)?.focus();
  return response.ok;
}

/** One at a time, since each press means something only beside the answer to the one before. A refusal drops the rest. */
function enqueue(work) {
  const before = waiting++ ? queue : Promise.resolve(true);
  queue = before.then((saved) => saved && work()).finally(() => waiting--);
}

const press = (label) => enqueue(() => !choice(label) || send(choice(label).form, choice(label)));

addEventListener("keydown", (event) => {
  if (!/^[1-9]$/.test(event.key) || event.repeat || isTyping(event)) return;
  const button = find(`[aria-keyshortcuts="${event.key}"]`);
  if (button) press(button.dataset.label);
});

addEventListener("click", (event) => {
  const [button, link] = [event.target.closest("[data-label]"), event.target.closest("a[href][data-key]")];
  if (button) {
    event.preventDefault();
    if (event.detail < 2) press(button.dataset.label); // a double click would set it and clear it
    if (event.detail) button.blur(); // so that the space bar still plays
  } else if (link && waiting) {
    event.preventDefault(); // moving on would hide a refusal
    queue.then((saved) => saved && location.assign(link.href));
  }
});

addEventListener("submit", (event) => {
  if (!event.target.matches(".label-names")) return;
  event.preventDefault();
  enqueue(() => send(event.target));
});
