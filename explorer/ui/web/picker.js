// The form for choosing a model, its checkpoint and its data.

import { button, html } from "./dom.js";
import { submitting, taskStatus } from "./status.js";

const PICKED = {
  model: ["Model", "file, variable or Hugging Face id"],
  checkpoint: ["Checkpoint", "if it needs one"],
  inputs: ["Inputs", "file, folder or variable"],
  calibration: ["Calibration", "other data, for Refine"],
};

export function pickerForm(store) {
  const root = html(".pe-picker");

  function form({ offers, words }) {
    const inputs = {};
    const fields = Object.entries(PICKED).map(([name, [label, placeholder]]) => {
      const list = `pe-offers-${Math.random()}`;
      const attributes = { "aria-label": label, placeholder, list, value: words[name] };
      const options = offers[name].map((value) => html("option", { value }));
      inputs[name] = html("input.pe-field.pe-grow", attributes);
      return html("label.pe-row", label, inputs[name], html("datalist", { id: list }, options));
    });
    const load = button("Load", () => {
      const typed = Object.entries(inputs).map(([name, { value }]) => [name, value.trim()]);
      store.send("load", { words: Object.fromEntries(typed.filter(([, word]) => word)) });
    });
    return [submitting(store, html(".pe-form", fields, load), load), taskStatus(store, ["load"])];
  }

  store.watch("picker", () => {
    root.hidden = !store.get("picker").offers;
    if (!root.hidden && !root.firstChild) root.append(...form(store.get("picker")));
  });
  return root;
}
