// The widget from the top: the verdict, the findings, the layers and plots, and the jobs' forms.

import { layerDetail } from "./detail.js";
import { html, replace } from "./dom.js";
import { keepFocus, routeKeys } from "./focus.js";
import { footer } from "./footer.js";
import { frontier } from "./frontier.js";
import { heatmap } from "./heatmap.js";
import { changedSamples } from "./outputs.js";
import { pickerForm } from "./picker.js";
import { keptPlans } from "./plans.js";
import { profile } from "./profile.js";
import { promptBox } from "./prompt.js";
import { notices, taskStatus } from "./status.js";
import { createStore, initializeModel } from "./store.js";
import { layerTable } from "./table.js";
import { tabs } from "./tabs.js";
import { toolbar } from "./toolbar.js";
import { findings, titleLine, verdictCards } from "./verdict.js";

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

function renderExplorer({ model, el }) {
  const store = createStore(model);
  const root = html(".pe-explorer");
  keepFocus(store, root);
  routeKeys(store, root);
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
  const measured = taskStatus(store, ["measure"]);
  const verdict = [titleLine(store), verdictCards(store), findings(store), measured];
  const forms = [promptBox(store), footer(store)];
  el.append(replace(root, pickerForm(store), notices(store, root), verdict, body, forms));
  store.watch("rerun", () => root.classList.toggle("pe-stale", store.isStale()));
  // Jupyter gives this class to a view that starts without a kernel, from a page's saved state.
  root.classList.toggle("pe-exported", el.classList.contains("jupyter-widgets-disconnected"));
  return store.close;
}

export default { initialize: initializeModel, render: renderExplorer };
