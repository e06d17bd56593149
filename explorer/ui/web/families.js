// The narrow formats in a menu: a line for each family, and one for the scales of integers.

import { button, html } from "./dom.js";
import { numberField, onEnter } from "./menu.js";

const SCALING = /_(channel|g\d+)$/;

// "int4_g64" is "int4" with other scales.
export function presetOf(format) {
  return format.replace(SCALING, "");
}

// `cell` makes the control for a format, from its name and its label.
export function familyLine({ title, hint, formats }, cell) {
  const cells = Object.entries(formats).map(([format, label]) => cell(format, label));
  return (
    cells.length > 0 &&
    html(
      ".pe-menu-row",
      { role: "group", "aria-label": `${title} formats` },
      html("span.pe-quiet", { title: hint }, title),
      html(".pe-menu-cells", cells),
    )
  );
}

export function familiesFor(store, field) {
  const barred = field === "inputs" ? "weights_only" : "inputs_only";
  return store.families.filter((family) => !family[barred]);
}

// Its `named` gives a preset's name under the chosen scales, or null if the size will not do.
// Set gives them to the `current` format. `on` has change() and choose(preset).
export function scalesLine(store, field, current, on) {
  const preset = current && presetOf(current);
  const isInteger = preset in store.groups;
  const [, suffix = "usual"] = SCALING.exec(current) ?? [];
  let chosen = suffix.startsWith("g") ? "groups" : suffix;
  const size = numberField("Group size", chosen === "groups" ? suffix.slice(1) : 64, 1, 999999999);

  function select(kind) {
    chosen = kind;
    for (const each of kinds) each.ariaPressed = String(each.dataset.kind === chosen);
    on.change();
  }

  // Inputs without groups have one calibrated scale, whatever the format's name says.
  const whole = field === "inputs" ? "by tensor" : "by channel";
  const kinds = [
    ["usual", "usual", `8 bits are scaled ${whole}, and fewer in groups of 32`],
    ["channel", whole, field === "inputs" ? "One calibrated scale" : "One scale for each channel"],
    ["groups", "groups of", "One scale for each group of this many values"],
  ].map(([kind, text, title]) => {
    const attributes = { title, "data-kind": kind, "aria-pressed": String(kind === chosen) };
    return html("button.pe-menu-cell", { ...attributes, onclick: () => select(kind) }, text);
  });
  const hint = isInteger ? `Give ${preset} these scales` : "Choose the integer's bits above";
  const set = button("Set", () => on.choose(preset), hint);
  set.disabled = !isInteger;
  size.addEventListener("input", () => select("groups"));
  const line = html(
    ".pe-menu-row.pe-menu-scales",
    { role: "group", "aria-label": "Scales of integers" },
    html("span.pe-quiet", { title: "For the integer format that you choose" }, "scales"),
    html(".pe-row", kinds, size, set),
  );
  onEnter(size, () => {
    select("groups");
    if (isInteger) set.click();
    else line.parentElement.querySelector(".pe-menu-cell").focus();
  });

  function named(format) {
    if (!(format in store.groups) || chosen === "usual") return format;
    if (chosen === "groups" && !size.validity.valid) return null;
    const block = chosen === "groups" ? size.valueAsNumber : 0;
    if (block === store.groups[format]) return format;
    return block ? `${format}_g${block}` : `${format}_channel`;
  }

  return { line, named, complain: () => size.reportValidity() };
}
