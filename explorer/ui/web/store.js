// What the parts of one view share: the kernel's traits, and the selection and the filter.

const TRAITS = `plan verdict figures sensitivity frontier kept own detail changes code rerun task
  pinned`.split(/\s+/);

export function createStore(model) {
  const events = new EventTarget();
  const structure = model.get("structure");
  const everyLayer = structure.layers.map((_, place) => place);
  const subscriptions = [];
  const unanswered = []; // Changes of plan that the kernel has yet to handle.
  let handled = model.get("clicks");

  const store = {
    ...structure,
    everyLayer,
    selected: new Set(), // Positions of layers, as in `matching`.
    matching: new Set(everyLayer), // Those that pass the filter.
    probed: null, // The format that the sensitivity column is for.

    get: (trait) => model.get(trait),
    look: (format) =>
      store.looks[format] ?? store.looks[format.startsWith("int4") ? "int4" : "custom"],
    isStale: () => unanswered.length > 0 || Object.keys(model.get("rerun")).length > 0,

    // Returns each layer's format, with the changes that are on their way.
    formats(field) {
      const edits = unanswered.filter((edit) => edit?.field === field);
      const formats = edits.length ? [...model.get("plan")[field]] : model.get("plan")[field];
      for (const { layers, value } of edits) for (const place of layers) formats[place] = value;
      return formats;
    },

    // Whether a close-up is of the run whose figures are shown.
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

    send: (action, details = {}) => model.send({ action, ...details }),

    // It shows at once, even if the kernel is busy with a cell.
    edit(action, details) {
      unanswered.push(details);
      store.send(action, details);
      store.emit("rerun");
      store.emit("plan");
    },

    select(places) {
      store.selected = new Set(places);
      store.emit("selected");
    },

    reveal(place) {
      store.select([place]);
      store.emit("reveal", place);
    },

    togglePins(places) {
      const pinned = new Set(model.get("pinned"));
      const allPinned = places.every((place) => pinned.has(place));
      for (const place of places) pinned[allPinned ? "delete" : "add"](place);
      model.set("pinned", [...pinned]);
      model.save_changes();
    },

    onResize(element, listener) {
      const observer = new ResizeObserver(listener);
      observer.observe(element);
      subscriptions.push(() => observer.disconnect());
    },

    close: () => subscriptions.forEach((cleanUp) => cleanUp()),
  };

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
  subscribe("change:clicks", () => {
    unanswered.splice(0, model.get("clicks") - handled);
    handled = model.get("clicks");
    store.emit("rerun");
    store.emit("plan");
  });
  for (const trait of TRAITS) subscribe(`change:${trait}`, () => store.emit(trait));
  subscribe("comm_live_update", () => store.emit("disconnected")); // It never comes back to life.
  subscribe("msg:custom", (message, buffers) => store.emit("message", { ...message, buffers }));
  return store;
}
