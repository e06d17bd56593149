// The containers that have scrolled out of sight, as one line above the table's rows.

import { html, replace } from "./dom.js";

export function createTrail(goTo) {
  const line = html(".pe-trail", { role: "navigation", "aria-label": "Containers", hidden: "" });
  let shown = [];

  function update(containers) {
    if (containers.length === shown.length && containers.at(-1) === shown.at(-1)) return;
    shown = containers;
    const link = (row) =>
      html("button", { tabindex: -1, title: row.path, onclick: () => goTo(row) }, row.label);
    replace(line, containers.map(link)).hidden = !containers.length;
  }

  return { line, update };
}
