// What the widget says of its jobs, of its questions, and of a kernel that does not answer.

import { button, html, replace } from "./dom.js";
import { downloadButton } from "./download.js";

const AT_WORK = {
  fix: "Fixing",
  refine: "Refining",
  sensitivity: "Estimating",
  search: "Searching",
  measure: "Measuring",
  generate: "Generating",
  keep: "Keeping",
  export: "Exporting",
  load: "Loading",
};
const EVENTS = { refine: "refinement", measure: "measurement", generate: "answer" };
const CANCELLABLE = ["fix", "refine", "sensitivity", "search", "generate"];
const TROUBLES = {
  busy: "The kernel is busy. Your click takes effect as soon as it is free.",
  silent: "The kernel has not answered. If it is not busy, it is gone: run the cells again.",
  offline: "The connection to the kernel is lost. The widget goes on once it is back.",
  gone: "The kernel is gone, so nothing can be changed here. Run the cells again.",
};

let isAwaited = false; // Whether the user has done nothing since they started a job.

function awaitOutcome() {
  isAwaited = true;
  const options = { capture: true, once: true, passive: true };
  for (const name of ["pointerdown", "keydown", "wheel"])
    window.addEventListener(name, () => (isAwaited = false), options);
}

// A job's lines lie beneath its button, and so often beyond the window's edge.
function showIfAwaited(line) {
  if (isAwaited) line.scrollIntoView({ block: "nearest" });
}

// Turns a job's button off while any job is at work, or while the plan gives it nothing to do.
export function startsJob(store, control, isDue = () => true) {
  control.addEventListener("click", awaitOutcome);
  store.watch("task plan", () => {
    control.disabled = Boolean(store.get("task").running) || !isDue();
  });
  return control;
}

// Makes Enter in a form's fields press its button, which starts a job.
export function submitting(store, form, control) {
  form.addEventListener("keydown", (event) => {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.altKey || event.metaKey);
    if (event.key !== "Enter" || !isPlain || event.isComposing) return;
    if (!event.target.matches("input")) return;
    event.preventDefault();
    control.click();
  });
  startsJob(store, control);
  return form;
}

export function filterLink(store, word, text = "Show the layers") {
  return html("button.pe-link.pe-action", { onclick: () => store.emit("filter", word) }, text);
}

// The progress of the named jobs, and their outcomes with the latest first.
export function taskStatus(store, names) {
  const progress = names.map((name) => progressLine(store, name));
  const root = html(".pe-statuses", progress);
  const lines = new Map(); // By id, since a line that was made anew would lose a download.
  store.watch("outcomes", () => {
    const outcomes = Object.values(store.get("outcomes")).filter(({ job }) => names.includes(job));
    for (const [id, { line }] of lines) {
      if (outcomes.some((each) => each.id === id)) continue;
      line.remove();
      lines.delete(id);
    }
    for (const outcome of outcomes) {
      const isNew = !lines.has(outcome.id);
      if (isNew) lines.set(outcome.id, outcomeLine(store, outcome, progress.at(-1)));
      const { line, update } = lines.get(outcome.id);
      update(outcome);
      if (isNew) showIfAwaited(line);
    }
  });
  return root;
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
    if (!line.hidden) showIfAwaited(line);
  });
  return line;
}

function outcomeLine(store, outcome, above) {
  const { job, message, tone, files, yes, runtime } = outcome;
  const text = html(".pe-grow");
  const actions = html(".pe-row", (yes ? answers : offers)(store, outcome));
  const figures = runtime ? runtimeFigures(runtime) : outcome.answers && bothTexts(outcome.answers);
  const attributes = { role: "status", "data-line": files[0] ?? job };
  const line = html(".pe-status", attributes, text, actions, figures);
  above.after(line);
  // Cancel gets the focus, so that a second Enter replaces nothing.
  if (yes && line.closest(".pe-explorer")?.contains(document.activeElement))
    actions.lastChild.focus();

  function update({ earlier }) {
    figures?.classList.toggle("pe-earlier", earlier);
    const since = files.length ? "export. Export again to write the new one" : (EVENTS[job] ?? job);
    line.dataset.tone = earlier && tone === "good" ? "calm" : tone;
    replace(text, earlier && html("b", `The plan has changed since this ${since}.\n`), message);
  }

  return { line, update };
}

function runtimeFigures({ machine, cards }) {
  const figure = ({ key, title, value, detail }) =>
    html("", { "data-figure": key }, html("span", title), html("b", value), html("span", detail));
  return html(".pe-runtime", html("span", `Measured in ${machine}`), cards.map(figure));
}

// What follows the place where they part is marked.
function bothTexts({ shared, plan, reference }) {
  const text = (title, rest) =>
    html("", { "data-answer": title }, html("span", title), html("p", shared, rest && html("mark", rest)));
  return html(".pe-texts", text("Reference", reference), text("This plan", plan));
}

function answers(store, { id, yes }) {
  const dismiss = () => store.send("dismiss", { outcome: id });
  const confirm = () => {
    store.send("confirm", { outcome: id });
    awaitOutcome();
  };
  const controls = [button(yes, confirm, undefined, ".pe-danger"), button("Cancel", dismiss)];
  for (const each of controls)
    each.addEventListener("keydown", (event) => event.key === "Escape" && dismiss());
  return controls;
}

function offers(store, outcome) {
  const onclick = () => store.send("dismiss", { outcome: outcome.id });
  return [
    outcome.job === "search" && outcome.applied && filterLink(store, "changed"),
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
