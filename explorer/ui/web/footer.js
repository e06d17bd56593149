// Search and Export.

import { button, dropdown, html, replace } from "./dom.js";
import { marker, shortName } from "./formats.js";
import { openMenu } from "./menu.js";
import { taskStatus } from "./status.js";

// Each budget's words, its usual value, and how many of the call's units make one of these.
const BUDGETS = {
  max_drift: ["drift ≤", 0.01, 1],
  max_accuracy_drop: ["accuracy drop in points ≤", 1, 0.01],
  max_metric_drop: ["metric drop ≤", 0.01, 1],
  max_bytes: ["size in MB ≤", null, 1e6],
};
const TARGET_NAMES = {
  onnx: "ONNX",
  onnxruntime: "ONNX Runtime",
  mxnet: "MXNet",
};

function formatChooser(store, chosen) {
  const control = button("", open, "The formats that the search may use", ".pe-select.pe-formats");
  const show = () => replace(control, [...chosen].map(shortName).join(", ") || "no format");

  function option(format) {
    const onchange = (event) => {
      chosen[event.target.checked ? "add" : "delete"](format);
      show();
    };
    const box = html("input", { type: "checkbox", checked: chosen.has(format) && "", onchange });
    return html("label.pe-menu-item", box, marker(store.look(format)), format);
  }

  function open() {
    const { dtype, weights } = store.get("plan");
    const offered = new Set([
      ...store.dtypes.slice(1),
      ...store.narrow,
      ...dtype,
      ...weights.filter(Boolean),
    ]);
    openMenu(control, () => [...offered].map(option));
  }

  show();
  return control;
}

function searchControls(store) {
  const formats = new Set(store.searched);
  const kind = dropdown(
    "Budget",
    Object.fromEntries(store.budgets.map((name) => [name, BUDGETS[name][0]])),
  );
  const limit = html("input.pe-field.pe-limit", {
    type: "number",
    "aria-label": "Limit",
    min: 0,
    step: "any",
    required: "",
    value: 0.01,
  });
  const target = dropdown(
    "Target",
    Object.fromEntries(store.targets.map((name) => [name, `for ${TARGET_NAMES[name] ?? name}`])),
  );
  const pins = html("span.pe-quiet");
  kind.addEventListener("change", () => {
    const megabytes = store.get("figures").bytes.reduce((a, b) => a + b, 0) / 1e6;
    limit.value = BUDGETS[kind.value][1] ?? Number((megabytes / 2).toPrecision(2));
  });
  const search = () => {
    if (!limit.reportValidity()) return;
    const budget = {
      [kind.value]: Number((limit.valueAsNumber * BUDGETS[kind.value][2]).toPrecision(12)),
    };
    store.send("search", { formats: [...formats], budget, target: target.value });
    store.emit("show", "Frontier");
  };
  const start = button(
    "Search",
    search,
    "Find and apply the best plan within this budget",
    ".pe-primary",
  );
  store.watch("pinned task", () => {
    const count = store.get("pinned").length;
    pins.textContent = count ? `${count} pinned` : "";
    start.disabled = Boolean(store.get("task").running);
  });
  return html(".pe-row.pe-search", kind, limit, formatChooser(store, formats), target, pins, start);
}

function exportControls(store) {
  const endings = { ".safetensors": ".safetensors", ".onnx": ".onnx" };
  if (store.targets.includes("mxnet")) endings["-symbol.json"] = "-symbol.json";
  const stem = html("input.pe-field.pe-grow", {
    "aria-label": "File name",
    value: `${store.name}-cast`,
    required: "",
  });
  const ending = dropdown("File format", endings);
  const write = () => {
    if (!stem.reportValidity()) return;
    const name = stem.value.trim();
    const typed = Object.keys(endings).find((each) => name.endsWith(each));
    if (typed) [stem.value, ending.value] = [name.slice(0, -typed.length), typed];
    store.send("export", { path: stem.value.trim() + ending.value });
  };
  const start = button("Export", write, "Write the model in the plan's formats", ".pe-primary");
  store.watch("task", () => (start.disabled = Boolean(store.get("task").running)));
  return html(".pe-row.pe-export", stem, ending, start);
}

export function footer(store) {
  return [
    html(".pe-footer", searchControls(store), exportControls(store)),
    taskStatus(store, ["search", "export"]),
  ];
}
