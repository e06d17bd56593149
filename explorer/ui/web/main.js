// The widget from the top: the verdict, the findings, the layers and plots, Search and Export.

import { layerDetail } from "./detail.js";
import { html, replace } from "./dom.js";
import { footer } from "./footer.js";
import { frontier } from "./frontier.js";
import { heatmap } from "./heatmap.js";
import { changedSamples } from "./outputs.js";
import { keptPlans } from "./plans.js";
import { profile } from "./profile.js";
import { createStore } from "./store.js";
import { layerTable } from "./table.js";
import { toolbar } from "./toolbar.js";
import { findings, titleLine, verdictCards } from "./verdict.js";

function tabs(store, contents) {
  const names = Object.keys(contents);
  const handles = names.map((name) =>
    html("button.pe-tab", { role: "tab", onclick: () => store.emit("show", name) }, name),
  );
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

// The kernel works out only what is in sight. A layer opens its detail, unless the heat map is shown.
function followSelection(store) {
  let panel = "";
  store.listen("show", (shown) =>
    store.send("watch", { panel: (panel = shown), layer: store.inspected() }),
  );
  store.listen(
    "selected",
    () => store.inspected() !== null && panel !== "Sensitivity" && store.emit("show", "Layer"),
  );
}

// Why the kernel refused a click. It stays until the next one.
function refusal(store, root) {
  const line = html(".pe-status.pe-refusal", { role: "alert", "data-tone": "bad", hidden: "" });
  store.listen(
    "message",
    (message) => message.refusal && (replace(line, message.refusal).hidden = false),
  );
  root.addEventListener("click", () => (line.hidden = true), true);
  return line;
}

function renderExplorer({ model, el }) {
  const store = createStore(model);
  // The attribute keeps JupyterLab from taking our keys as commands for the notebook.
  const root = html(".pe-explorer", { "data-lm-suppress-shortcuts": "true" });
  const side = tabs(store, {
    Frontier: frontier(store),
    Sensitivity: heatmap(store),
    Layer: layerDetail(store),
    Outputs: changedSamples(store),
    Plans: keptPlans(store),
  });
  const body = html(
    ".pe-body",
    html(".pe-layers", toolbar(store), layerTable(store)),
    profile(store),
    side,
  );
  followSelection(store);
  const verdict = [titleLine(store), verdictCards(store), findings(store)];
  el.append(replace(root, verdict, refusal(store, root), body, footer(store)));
  store.watch("rerun", () => root.classList.toggle("pe-stale", store.isStale()));
  store.listen("disconnected", () => root.classList.add("pe-disconnected"));
  // Jupyter gives this class to a view that starts without a kernel, from a page's saved state.
  root.classList.toggle("pe-exported", el.classList.contains("jupyter-widgets-disconnected"));
  return store.close;
}

export default { render: renderExplorer };
