// The filter, what can be done with a selection, and Undo and Reset.

import { button, html } from "./dom.js";
import { inEveryBlock, matcher } from "./outline.js";

export function toolbar(store) {
  const filter = html("input.pe-field.pe-grow", {
    type: "search",
    placeholder: "Filter by name, kind or glob",
    "aria-label": "Filter layers",
    oninput,
  });
  const count = html("span.pe-quiet");
  const twins = button(
    "In every block",
    () => store.select(inEveryBlock(store)),
    "Select the same layer in every repeated block (B)",
  );
  const undo = button("Undo", () => store.edit("undo"), "Take back the latest change");
  const reset = button(
    "Reset",
    () => store.edit("reset"),
    "Return to the formats that the model was loaded with",
  );

  function oninput() {
    const matches = matcher(filter.value);
    store.matching = new Set(store.everyLayer.filter((place) => matches(store.layers[place])));
    // A control must not change layers that are out of sight.
    store.select([...store.selected].filter((place) => store.matching.has(place)));
    store.emit("matching");
  }

  store.listen("find", () => filter.focus());
  store.listen("reveal", (place) => {
    if (store.matching.has(place)) return;
    filter.value = "";
    oninput();
  });
  store.watch("plan selected", () => {
    const { size } = store.selected;
    count.textContent = size > 1 ? `${size} selected` : "";
    twins.hidden = inEveryBlock(store).length <= size;
    undo.disabled = !store.get("plan").can_undo;
    reset.disabled = !store.get("plan").can_reset;
  });
  return html(".pe-row", filter, count, twins, undo, reset);
}
