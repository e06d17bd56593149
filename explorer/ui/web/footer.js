// Search, Refine and Export.

import { button, dropdown, html, replace } from "./dom.js";
import { familiesFor, familyLine } from "./families.js";
import { shortName } from "./formats.js";
import { openMenu } from "./menu.js";
import { counted } from "./numbers.js";
import { refineButton } from "./refined.js";
import { submitting, taskStatus } from "./status.js";
import { onTarget } from "./target.js";

// Each budget's words, its usual value, and how many of the call's units make one of these.
const BUDGETS = {
  max_drift: ["drift ≤", 0.01, 1],
  max_kl: ["KL divergence ≤", 0.01, 1],
  max_accuracy_drop: ["accuracy drop in points ≤", 1, 0.01],
  max_metric_drop: ["metric drop ≤", 0.01, 1],
  max_bytes: ["size in MB ≤", null, 1e6],
};
const LONGEST_LIST = 24; // In letters. The formats of a longer one are counted.
const ENDINGS = {
  ".safetensors": ".safetensors",
  ".onnx": ".onnx",
  ".gguf": ".gguf",
  "-symbol.json": "-symbol.json",
  "": "a folder",
  ".html": ".html report",
  ".json": ".json plan",
};

function formatChooser(store, chosen, onChange) {
  const control = button("", open, undefined, ".pe-select.pe-formats");

  function show() {
    const names = [...chosen].map(shortName).join(", ") || "no format";
    control.title = `The search may use ${names}`;
    replace(control, names.length > LONGEST_LIST ? counted(chosen.size, "format") : names);
  }

  function option(format, label) {
    const onchange = (event) => {
      chosen[event.target.checked ? "add" : "delete"](format);
      show();
      onChange();
    };
    const checked = chosen.has(format) && "";
    const box = html("input", { type: "checkbox", "aria-label": format, checked, onchange });
    return html("label.pe-menu-cell.pe-row", { title: format }, box, label);
  }

  function open() {
    const { dtype, weights } = store.get("plan");
    const named = (formats) => Object.fromEntries(formats.map((each) => [each, shortName(each)]));
    const isListed = (format) =>
      store.pairs.includes(format) || (store.looks[format] && format !== store.dtypes[0]);
    const others = [...dtype, ...weights, ...chosen].filter((each) => each && !isListed(each));
    const families = [
      { title: "dtype", formats: named(store.dtypes.slice(1)) },
      ...familiesFor(store, "weights"),
      { title: "pairs", hint: "For the weights + for the inputs", formats: named(store.pairs) },
      { title: "in use", formats: named(others) },
    ];
    openMenu(control, () => families.map((family) => familyLine(family, option)));
  }

  onTarget(store, ({ formats }) => {
    chosen.clear();
    for (const format of formats) chosen.add(format);
    show();
    onChange();
  });
  return control;
}

function searchControls(store) {
  const formats = new Set();
  const kind = dropdown(
    "Budget",
    Object.fromEntries(store.budgets.map((name) => [name, BUDGETS[name][0]])),
  );
  kind.value = `max_${store.measure}`;
  const limit = html("input.pe-field.pe-limit", {
    type: "number",
    "aria-label": "Limit",
    min: 0,
    step: "any",
    required: "",
    value: 0.01,
  });
  const goal = dropdown("Minimise", { bytes: "least bytes", time: "least time" });
  let isSuggested = false; // Whether the limit is a size of the kernel's, until the user types one.

  const wanted = () => ({ formats: [...formats] });

  function suggestSize() {
    store.send("suggest_size", { search: isSuggested ? wanted() : null });
    showSize();
  }

  function showSize() {
    const { bytes, search } = store.get("size");
    const isCurrent = JSON.stringify(search) === JSON.stringify(wanted());
    if (isSuggested) limit.value = isCurrent ? bytes / 1e6 : "";
  }

  // Within a size, the search minimises the error.
  const offerGoal = () => (goal.hidden = !store.target().can_time || kind.value === "max_bytes");

  onTarget(store, offerGoal);
  kind.addEventListener("change", () => {
    offerGoal();
    const wasSuggested = isSuggested;
    isSuggested = kind.value === "max_bytes";
    limit.value = BUDGETS[kind.value][1] ?? "";
    if (isSuggested || wasSuggested) suggestSize();
  });
  limit.addEventListener("input", () => {
    if (!isSuggested) return;
    isSuggested = false;
    suggestSize();
  });
  store.listen("size", showSize);
  const search = () => {
    if (!limit.reportValidity()) return;
    const budget = {
      [kind.value]: Number((limit.valueAsNumber * BUDGETS[kind.value][2]).toPrecision(12)),
    };
    store.send("search", { ...wanted(), budget, minimize: goal.hidden ? "bytes" : goal.value });
    store.emit("show", "Frontier");
  };
  const start = button(
    "Search",
    search,
    "Find and apply the best plan within this budget",
    ".pe-primary",
  );
  const chooser = formatChooser(store, formats, () => isSuggested && suggestSize());
  const form = html(".pe-row.pe-search", kind, limit, chooser, goal, start);
  return submitting(store, form, start);
}

function exportControls(store) {
  const offered = { ...ENDINGS };
  if (!store.targets.some(({ name }) => name === "mxnet")) delete offered["-symbol.json"];
  if (!store.targets.some(({ name }) => name === "llama.cpp")) delete offered[".gguf"];
  if (!store.targets.some(({ ending }) => ending === "")) delete offered[""];
  const name = html("input.pe-field.pe-grow", {
    "aria-label": "File name",
    value: `${store.name}-cast`,
    required: "",
  });
  const ending = dropdown("File format", offered);
  // Letters alone, so that "resnet.v2" has none. The kernel refuses one that it does not know.
  const typedEnding = () => /(-symbol\.json|\.[a-z]+)$/i.exec(name.value.trim())?.[0];

  function followName() {
    const typed = typedEnding()?.toLowerCase();
    const known = typed === ".htm" ? ".html" : typed;
    if (known in offered) ending.value = known;
    return known in offered;
  }

  name.addEventListener("input", followName);
  ending.addEventListener("change", () => {
    const [stem, typed] = [name.value.trim(), typedEnding()];
    if (typed) name.value = stem.slice(0, -typed.length) + ending.value;
  });
  onTarget(store, (target) => {
    const folder = ending.querySelector('option[value=""]');
    if (folder) folder.disabled = target.ending !== "";
    if (!followName() && target.ending in offered) ending.value = target.ending;
  });
  const write = () => {
    name.value = name.value.trim();
    if (/[/\\]$/.test(name.value)) name.value += name.defaultValue; // A folder.
    if (name.reportValidity())
      store.send("export", { path: name.value + (typedEnding() ? "" : ending.value) });
  };
  const start = button("Export", write, "Write the model, its report or its plan", ".pe-primary");
  const style = `--pe-letters: ${name.value.length}`; // A long name gets a line of its own.
  return submitting(store, html(".pe-row.pe-export", { style }, name, ending, start), start);
}

export function footer(store) {
  return [
    html(".pe-footer", searchControls(store), refineButton(store), exportControls(store)),
    taskStatus(store, ["search"]),
    taskStatus(store, ["refine"]),
    taskStatus(store, ["export"]),
  ];
}
