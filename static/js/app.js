// What every page does: selection, filters, previews, shortcuts and live updates.
import { hasEdits, isLeaving } from "./edits.js";
import { getParam, isTyping, setParam } from "./page.js";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const TICKS = "input[type=checkbox]:is([name=selected], [data-selects])";

function showSelection() {
  const ticked = all(TICKS).filter((box) => box.checked);
  const bar = document.querySelector("#bulk");
  if (bar) {
    const everything = bar.elements.everything;
    // "All that match" would act on a row that has just been unticked.
    if (everything && ticked.length < all(TICKS).length) everything.checked = false;
    bar.hidden = !ticked.length;
    const count = everything?.checked ? everything.dataset.total : ticked.length;
    bar.querySelector("[data-selection-count]").textContent = `${count} selected`;
  }
  for (const box of all("[data-select-all]")) {
    box.checked = ticked.length > 0 && ticked.length === all(TICKS).length;
    box.indeterminate = ticked.length > 0 && !box.checked;
  }
  for (const button of all("[data-needs]")) {
    const [least, most] = button.dataset.needs.split("-").map(Number);
    const count = ticked.filter((box) => box.form === button.form).length;
    button.disabled = count < least || count > most;
  }
  return ticked;
}

addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all], [name=everything]:checked")) {
    all(TICKS).forEach((box) => (box.checked = target.checked));
  }
  if (target.matches(`${TICKS}, [data-select-all], [name=everything]`)) {
    const selected = showSelection().map((box) => box.value).join(",");
    setParam("selected", selected);
    for (const link of all("a[data-keeps-selection]")) {
      const query = new URLSearchParams(link.search);
      query.set("selected", selected);
      link.search = query;
    }
  } else if (target.form?.matches("[data-submit-on-change]") && target.type !== "search") {
    target.form.requestSubmit();
  }
});

// Empty filters stay out of the address.
addEventListener("formdata", ({ target, formData }) => {
  if (target.role !== "search") return;
  if ("keepsSelection" in target.dataset) formData.set("selected", getParam("selected") ?? "");
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
}, true);

addEventListener("keydown", (event) => {
  // Enter would otherwise press the form's first button, whichever box it was typed in.
  if (event.key === "Enter" && event.target.matches("input") && event.target.form?.id === "bulk") {
    event.preventDefault();
    event.target.form.querySelector(`button[value="${event.target.dataset.enter}"]`)?.click();
  } else if (!isTyping(event) && /^[a-z]$/i.test(event.key)) {
    document.querySelector(`a[href][data-key="${event.key.toLowerCase()}"]`)?.click();
  }
});

for (const [type, playing] of [["pointerover", true], ["focusin", true], ["pointerout", false], ["focusout", false]]) {
  addEventListener(type, ({ target }) => {
    const video = target.closest?.(".card")?.querySelector("[data-preview]");
    if (!video) return;
    video.playbackRate = 0.5;
    if (!playing) video.pause();
    else video.play().catch((error) => error.name === "AbortError" || reportError(error)); // left before it began
  });
}

// An update replaces parts of the page, so it waits while that would undo what someone is doing there.
function isBusy() {
  const inLivePart = (node) => node?.closest?.("[hx-swap-oob], [data-live]");
  const selection = getSelection();
  return (
    isLeaving() ||
    all(TICKS).some((box) => box.checked) ||
    all("[data-live] input[type=checkbox]").some((box) => box.checked !== box.defaultChecked) ||
    (document.activeElement.matches(":focus-visible") && inLivePart(document.activeElement)) ||
    (!selection.isCollapsed && inLivePart(selection.anchorNode.parentElement))
  );
}

// htmx strips hx-swap-oob from what it swaps in, so the parts are remembered by id.
const liveIds = all("[hx-swap-oob]").map((part) => part.id);
const markLiveParts = () => liveIds.forEach((id) => document.getElementById(id)?.setAttribute("data-live", ""));

addEventListener("htmx:beforeRequest", (event) => {
  if (event.target.id === "poller" && (document.hidden || isBusy())) event.preventDefault();
});
addEventListener("htmx:configRequest", (event) => {
  if (event.target.id === "poller") event.detail.path = location.pathname + location.search;
});
addEventListener("htmx:beforeSwap", (event) => {
  if (event.target.id === "poller" && isBusy()) event.preventDefault();
});
addEventListener("htmx:afterSettle", () => {
  document.querySelector("#offline").hidden = true;
  markLiveParts();
  showSelection();
});
const OUT_OF_DATE = {
  401: "Your session has ended, so this page is out of date. What you typed is kept when you send it and sign in.",
  404: "What this page shows has been deleted.",
};
const NOT_ANSWERING = document.querySelector("#offline").textContent;
for (const type of ["htmx:sendError", "htmx:responseError"]) {
  addEventListener(type, ({ detail: { xhr } }) => {
    if (xhr.status === 401 && !hasEdits()) return location.reload();
    const textContent = OUT_OF_DATE[xhr.status] ?? NOT_ANSWERING;
    Object.assign(document.querySelector("#offline"), { textContent, hidden: false });
  });
}

markLiveParts();
showSelection();

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.parentElement.querySelector("code");
  getSelection().selectAllChildren(code); // the clipboard needs a secure page, and the keyboard does not
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  target.textContent = copied ? "Copied" : "Press Ctrl-C";
  setTimeout(() => (target.textContent = "Copy"), 2500);
});
