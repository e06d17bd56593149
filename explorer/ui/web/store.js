// What the parts of one view share: the kernel's traits, and the selection and the filter.

import { connect, keepListening } from "./connection.js";
import { presetOf } from "./families.js";
import { followSnapshot, redrawIfNotFound } from "./reload.js";

const TRAITS =
  `plan pinned changed verdict figures sensitivity frontier kept own detail changes code
  rerun task outcomes size picker`.split(/\s+/);
const CHANGES_OF_PLAN = ["set", "retarget", "set_kv_cache", "apply", "restore", "undo", "reset"];
const LOST = "A click was lost on its way. The widget shows what the kernel has.";

let isRendered = false; // anywidget loads this module anew for each model.

// What a page does once for a widget, however many views it has.
export function initializeModel({ model }) {
  followSnapshot(model);
  keepListening(model);
  redrawIfNotFound(model, () => isRendered);
}

export function createStore(model) {
  isRendered = true;
  const events = new EventTarget();
  const structure = model.get("structure");
  const everyLayer = structure.layers.map((_, place) => place);
  const subscriptions = [];
  const connection = connect(model, announceWaiting);
  const unanswered = (...actions) =>
    connection.waiting.filter(({ action }) => actions.includes(action)).map((each) => each.details);

  const store = {
    ...structure,
    everyLayer,
    errorName: structure.measure === "kl" ? "KL" : "drift", // Of plans and of sensitivities.
    selected: new Set(), // Positions of layers, as in `matching`.
    matching: new Set(everyLayer), // Those that pass the filter.
    probed: null, // The format that the sensitivity column is for.

    get(trait) {
      if (trait === "task" && connection.trouble === "gone") return {};
      return trait === "pinned" ? pins() : model.get(trait);
    },
    trouble: () => connection.trouble,
    look: (format) => store.looks[presetOf(format)] ?? store.looks.custom,
    isStale: () =>
      unanswered(...CHANGES_OF_PLAN).length > 0 || Object.keys(model.get("rerun")).length > 0,
    // The figures of the batches that are done, unless a click has outdated them.
    partial: () => (unanswered(...CHANGES_OF_PLAN).length ? null : model.get("rerun").partial),

    // Returns each layer's format, with the changes that are on their way.
    formats(field) {
      const edits = unanswered("set").filter((edit) => edit.field === field);
      const formats = edits.length ? [...model.get("plan")[field]] : model.get("plan")[field];
      for (const { layers, value } of edits) for (const place of layers) formats[place] = value;
      return formats;
    },

    // Returns the target's entry in `targets`, with a change that is on its way.
    target() {
      const { target } = unanswered("retarget").at(-1) ?? model.get("plan");
      return store.targets.find(({ name }) => name === target);
    },

    kvCache() {
      const due = unanswered("set_kv_cache").at(-1);
      return due ? due.value : model.get("plan").kv_cache;
    },

    // Whether a detail panel is of the run whose figures are shown.
    isCurrent: (trait) => model.get(trait).run === model.get("figures").run,
    inspected: () => (store.selected.size === 1 ? [...store.selected][0] : null),

    // Returns a function from a layer's position to its figure. Own errors arrive after the others.
    column(name, { mayBeEarlier = false } = {}) {
      if (name === "shape") return (place) => store.layers[place].shape.reduce((a, b) => a * b, 1);
      let values = model.get("figures")[name];
      if (name === "sensitivity") values = model.get(name)[store.probed];
      if (name === "own" && (mayBeEarlier || store.isCurrent(name))) values = model.get(name).own;
      return (place) => Number(values?.[place]);
    },

    emit: (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail })),

    // Returns a function that stops listening.
    listen(name, listener) {
      const handle = (event) => listener(event.detail);
      events.addEventListener(name, handle);
      return () => events.removeEventListener(name, handle);
    },

    // Draws now, and once in each frame in which any of the named things changed.
    watch(names, draw) {
      let due = false;
      const schedule = () => {
        if (due) return;
        due = true;
        requestAnimationFrame(() => {
          due = false;
          draw();
        });
      };
      for (const name of names.split(" ")) store.listen(name, schedule);
      draw();
      return schedule;
    },

    // Resolves to the kernel's answer.
    async send(action, details) {
      const answer = await connection.ask(action, details);
      const notice = answer.refusal ?? answer.remark ?? (answer.lost && LOST);
      if (notice) store.emit("notice", notice);
      return answer;
    },

    // It shows at once, even if the kernel is busy with a cell.
    edit(action, details) {
      store.send(action, details);
      announceWaiting();
    },

    refuse: (reason) => store.emit("notice", reason),

    select(places) {
      store.selected = new Set(places);
      store.emit("selected");
    },

    reveal(place) {
      store.select([place]);
      store.emit("reveal", place);
    },

    togglePins(layers) {
      const pinned = new Set(pins());
      store.edit("pin", { layers, pinned: !layers.every((place) => pinned.has(place)) });
    },

    onResize(element, listener) {
      const observer = new ResizeObserver(listener);
      observer.observe(element);
      subscriptions.push(() => observer.disconnect());
    },

    onClose: (cleanUp) => subscriptions.push(cleanUp),
    close: () => subscriptions.forEach((cleanUp) => cleanUp()),
  };

  // With the changes that are on their way.
  function pins() {
    const places = new Set(model.get("pinned"));
    for (const { layers, pinned } of unanswered("pin"))
      for (const place of layers) places[pinned ? "add" : "delete"](place);
    return [...places];
  }

  function announceWaiting() {
    for (const name of ["rerun", "plan", "pinned", "task", "trouble"]) store.emit(name);
  }

  function chooseProbed() {
    const known = Object.keys(model.get("sensitivity"));
    if (!known.includes(store.probed)) store.probed = known.includes("int8") ? "int8" : known[0];
  }

  function subscribe(event, listener) {
    model.on(event, listener);
    subscriptions.push(() => model.off(event, listener));
  }

  chooseProbed();
  subscribe("change:sensitivity", chooseProbed);
  for (const trait of TRAITS) subscribe(`change:${trait}`, () => store.emit(trait));
  store.onClose(connection.close);
  return store;
}
