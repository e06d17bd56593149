// The menu of targets, and the button that measures a plan in its target's runtime.

import { button, dropdown, html } from "./dom.js";
import { startsJob } from "./status.js";

export function targetControls(store) {
  const entries = store.targets.map(({ name, title }) => [name ?? "", title]);
  const menu = dropdown("Target", Object.fromEntries(entries));
  menu.addEventListener("change", () => store.edit("retarget", { target: menu.value || null }));
  const measure = button("Measure", () => store.send("measure"), undefined, ".pe-primary");
  store.watch("plan", () => {
    const { name, title, can_time } = store.target();
    menu.value = name ?? "";
    measure.hidden = !can_time;
    measure.title = `Run this plan's export in ${title}, for its drift, time and memory there`;
  });
  const title = "What the model is for. The figures, the menus, Search and Export follow it";
  return html(
    ".pe-row.pe-target",
    html("label.pe-row", { title }, "Target", menu),
    startsJob(store, measure),
  );
}

// Calls `follow` now, and whenever the target has become another.
export function onTarget(store, follow) {
  let last = null;
  store.watch("plan", () => store.target() !== last && follow((last = store.target())));
}
