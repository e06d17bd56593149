// What the widget says of its jobs, of its questions, and of a kernel that does not answer.

import { button, html, replace } from "./dom.js";
import { downloadButton } from "./download.js";

const AT_WORK = {
  fix: "Fixing",
  sensitivity: "Estimating",
  search: "Searching",
  keep: "Keeping",
  export: "Exporting",
  load: "Loading",
};
const CANCELLABLE = ["fix", "sensitivity", "search"];
const TROUBLES = {
  busy: "The kernel is busy. Your click takes effect as soon as it is free.",
  silent: "The kernel has not answered. If it is not busy, it is gone: run the cells again.",
  offline: "The connection to the kernel is lost. The widget goes on once it is back.",
  gone: "The kernel is gone, so nothing can be changed here. Run the cells again.",
};

// Makes Enter in a form's fields press its button, which is off while a job is at work.
export function submitting(store, form, control) {
  form.addEventListener("keydown", (event) => {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.altKey || event.metaKey);
    if (event.key !== "Enter" || !isPlain || event.isComposing) return;
    if (!event.target.matches("input")) return;
    event.preventDefault();
    control.click();
  });
  store.watch("task", () => (control.disabled = Boolean(store.get("task").running)));
  return form;
}

export function filterLink(store, word, text = "Show the layers") {
  return html("button.pe-link.pe-action", { onclick: () => store.emit("filter", word) }, text);
}

// The progress of the job that the first name stands for, and the outcome on each named line.
export function taskStatus(store, names) {
  const lines = names.map((name) => outcomeLine(store, name));
  return html(".pe-statuses", progressLine(store, names[0]), lines);
}

function progressLine(store, name) {
  const text = html(".pe-grow");
  const cancel = button("Cancel", () => {
    store.send("cancel");
    cancel.disabled = true;
  });
  const offered = CANCELLABLE.includes(name) && cancel;
  const line = html(".pe-status", { role: "status", "data-tone": "busy" }, text, offered);
  store.watch("task", () => {
    const { name: running, step } = store.get("task");
    line.hidden = running !== name;
    cancel.disabled &&= !line.hidden;
    replace(text, !line.hidden && `${AT_WORK[name]}${step ? `: ${step}` : "…"}`);
  });
  return line;
}

function outcomeLine(store, name) {
  const [text, actions] = [html(".pe-grow"), html(".pe-row")];
  const line = html(".pe-status", { role: "status", "data-line": name }, text, actions);
  let shown; // The outcome whose buttons are there, which a download must not lose.
  store.watch("outcomes", () => {
    const outcome = store.get("outcomes")[name];
    const { id, message, tone, earlier, files } = outcome ?? {};
    line.hidden = !outcome;
    line.dataset.tone = earlier && tone === "good" ? "calm" : tone;
    const since = files?.length ? "export. Export again to write the new one" : "search";
    replace(text, earlier && html("b", `The plan has changed since this ${since}.\n`), message);
    if (id === shown) return;
    shown = id;
    replace(actions, outcome && (outcome.yes ? answers : offers)(store, outcome, name));
    // Cancel gets the focus, so that a second Enter replaces nothing.
    const hasFocus = line.closest(".pe-explorer")?.contains(document.activeElement);
    if (outcome?.yes && hasFocus) actions.lastChild.focus();
  });
  return line;
}

function answers(store, { id, yes }) {
  const dismiss = () => store.send("dismiss", { outcome: id });
  const controls = [
    button(yes, () => store.send("confirm", { outcome: id }), undefined, ".pe-danger"),
    button("Cancel", dismiss),
  ];
  for (const each of controls)
    each.addEventListener("keydown", (event) => event.key === "Escape" && dismiss());
  return controls;
}

function offers(store, outcome, name) {
  const onclick = () => store.send("dismiss", { outcome: outcome.id });
  return [
    name === "search" && outcome.applied && filterLink(store, "changed"),
    outcome.files.map((_, file) => downloadButton(store, outcome, file)),
    html("button.pe-link", { "aria-label": "Dismiss", onclick }, "✕"),
  ];
}

// Trouble with the kernel, or why a click was refused. It lies over the top of what is in sight.
export function notices(store, root) {
  const line = html(".pe-notice", { role: "alert" });
  const holder = html(".pe-notices", line);
  let said = null; // Until the next click or key.

  function moveIntoSight() {
    const observer = new IntersectionObserver(([{ intersectionRect }]) => {
      observer.disconnect();
      const hidden = intersectionRect.top - holder.getBoundingClientRect().top;
      line.style.top = `${intersectionRect.height ? Math.max(hidden, 0) : 0}px`;
    });
    observer.observe(root);
  }

  function draw() {
    const isGone = store.trouble() === "gone";
    const isLoading = store.get("task").name === "load";
    const trouble = isLoading && store.trouble() === "busy" ? null : store.trouble();
    const text = TROUBLES[trouble] ?? said;
    if (text && text !== line.textContent) moveIntoSight();
    replace(line, text).hidden = !text;
    line.dataset.tone = isGone ? "bad" : "question";
    root.classList.toggle("pe-disconnected", isGone);
    for (const part of root.children) {
      const isOff = isGone || (isLoading && !part.matches(".pe-picker"));
      part.inert = isOff && part !== holder;
      if (isOff && part.matches(":popover-open")) part.hidePopover();
    }
  }

  const redraw = store.watch("trouble task", draw);
  const say = (text) => {
    said = text;
    redraw();
  };
  store.listen("notice", say);
  for (const event of ["pointerdown", "keydown"])
    root.addEventListener(event, () => said && say(null), true);
  root.addEventListener("pointerdown", () => store.trouble() && moveIntoSight());
  redraw(); // The root has no children yet.
  return holder;
}
