// Keeps what somebody has typed from being lost to a reload, or to leaving the page.
const BOXES = "textarea, input:is(:not([type]), [type=text], [type=search])";
const LEAVING_MS = 3000;

const edited = (root) => [...root.querySelectorAll(BOXES)].filter((box) => box.value !== box.defaultValue);
export const hasEdits = () => edited(document).length > 0;

let sent = { form: null, at: -Infinity };
addEventListener("submit", ({ target }) => (sent = { form: target, at: performance.now() }));

/** An update would renew a form's token, and the second half of a double click would count as new work. */
export const isLeaving = () => performance.now() - sent.at < LEAVING_MS;

addEventListener("beforeunload", (event) => {
  const unsent = [...document.querySelectorAll("[data-guards-edits]")].filter((form) => form !== sent.form || !isLeaving());
  if (unsent.some((form) => edited(form).length)) event.preventDefault();
});
