// The panels beside the table, of which one is shown.

import { html } from "./dom.js";

export function tabs(store, contents) {
  const names = Object.keys(contents);
  const handles = names.map((name, slot) => {
    const onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      const next = handles.at((slot + step) % names.length);
      next.focus();
      next.click();
    };
    const onclick = () => store.emit("show", name);
    return html("button.pe-tab", { role: "tab", onclick, onkeydown }, name);
  });
  const panels = names.map((name) =>
    html(".pe-panel", { role: "tabpanel", "aria-label": name }, contents[name]),
  );
  store.listen("show", (shown) =>
    names.forEach((name, slot) => {
      handles[slot].setAttribute("aria-selected", String(name === shown));
      panels[slot].hidden = name !== shown;
    }),
  );
  store.emit("show", names[0]);
  return html(".pe-tabs", html(".pe-tab-list", { role: "tablist" }, handles), panels);
}
