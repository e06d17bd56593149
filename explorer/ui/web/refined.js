// The Refine button, and the marks of what is refined.

import { button, html } from "./dom.js";
import { counted } from "./numbers.js";
import { startsJob } from "./status.js";

const METHOD_WORDS = {
  balance: "balanced with its inputs",
  gptq: "rounded with compensation (GPTQ)",
  bias: "bias corrected",
};

export function describeMethods(methods) {
  return methods.map((method) => METHOD_WORDS[method] ?? method).join(", ");
}

export function refinedMark(attributes = { "aria-hidden": "true" }) {
  return html("span.pe-refined", attributes);
}

// Returns what the mark of a row says, or "" if none of its layers is refined.
export function describeRefined(store, places, isGroup) {
  const { refined } = store.get("figures");
  const count = places.filter((place) => refined[place].length).length;
  if (!count) return "";
  if (isGroup) return `${counted(count, "layer")} refined`;
  return `Refined: ${describeMethods(refined[places[0]])}`;
}

// Returns "measured on 180 of 360 samples": a refined plan's leave out those it was fitted to.
export function measuredOn(store, samples) {
  const part = samples < store.samples ? `${samples.toLocaleString("en")} of ` : "";
  return `measured on ${part}${counted(store.samples, "sample")}`;
}

export function refineButton(store) {
  const control = button("Refine", () => store.send("refine"), undefined, ".pe-primary");
  const isNarrow = (field) =>
    store.formats(field).some((format, place) => format && store.layers[place][field]);
  const isDue = () => isNarrow("weights") || isNarrow("inputs");
  store.watch("plan", () => {
    control.title = isDue()
      ? "Fit the narrow weights and inputs to the data, where that lowers the error"
      : "There is nothing to refine: first choose a narrow format for weights or inputs";
  });
  return startsJob(store, control, isDue);
}
