// The filter, what can be done with a selection, and Undo and Reset.

import { button, html } from "./dom.js";
import { layerFilter } from "./filter.js";
import { inEveryBlock, repeatable } from "./outline.js";
import { filterLink } from "./status.js";

export function toolbar(store) {
  const count = html("span.pe-quiet");
  const pins = filterLink(store, "pinned", "");
  const twins = button(
    "In every block",
    () => store.select(inEveryBlock(store)),
    "Select the same layers in every repeated block (B)",
  );
  const undo = button("Undo", () => store.edit("undo"), "Take back the latest change (Ctrl+Z)");
  const reset = button(
    "Reset",
    () => store.edit("reset"),
    "Return to the formats that the model was loaded with",
  );

  store.watch("plan pinned selected matching", () => {
    const { size } = store.selected;
    count.textContent = size > 1 ? `${size} selected` : "";
    const pinned = store.get("pinned").length;
    pins.textContent = pinned ? `${pinned} pinned` : "";
    twins.hidden = inEveryBlock(store).length <= repeatable(store).length;
    undo.disabled = !store.get("plan").can_undo;
    reset.disabled = !store.get("plan").can_reset;
  });
  return html(".pe-row.pe-toolbar", layerFilter(store), count, pins, twins, undo, reset);
}
