// A format's marker, and the menu in which one is chosen.

import { button, html, replace, svg } from "./dom.js";
import { familiesFor, familyLine, presetOf, scalesLine } from "./families.js";
import { menuLimits } from "./limits.js";
import { numberField, onEnter, openMenu } from "./menu.js";
import { counted, formatErrors, together } from "./numbers.js";

export const FIELDS = ["dtype", "weights", "inputs"];
export const MIXED = "mixed";

export function markerPath(look, x, y, radius) {
  const corners = look.marker.map(
    ([dx, dy]) => `${(x + dx * radius).toFixed(1)},${(y - dy * radius).toFixed(1)}`,
  );
  return `M${corners.join("L")}Z`;
}

export function marker(look) {
  const shape = svg("path", { d: markerPath(look, 5, 5, 5), fill: look.colour });
  return svg("svg", { class: "pe-marker", viewBox: "0 0 10 10", "aria-hidden": true }, shape);
}

export function shortName(format) {
  if (/^i?q\d_\w+$/.test(format)) return format; // GGUF's types are known by these names.
  return format
    .replace("float8_e4m3fn_dynamic", "fp8_dynamic")
    .replace(/float8_(e\dm\d)(fn)?/g, "fp8 $1")
    .replace("float_", "")
    .replaceAll("_dynamic", " dyn")
    .replaceAll("_channel", " ch")
    .replaceAll("_", " ");
}

// Returns each format with the layers that have it, the commonest first.
export function groupedByFormat(formats, places) {
  const groups = new Map();
  for (const place of places) {
    if (!groups.has(formats[place])) groups.set(formats[place], []);
    groups.get(formats[place]).push(place);
  }
  return [...groups].sort(([, a], [, b]) => b.length - a.length);
}

// The same, of the layers on which the field has an effect.
export function formatsAmong(store, places, field) {
  const affected = places.filter((place) => store.layers[place][field]);
  return groupedByFormat(store.formats(field), affected);
}

// Returns the layers' format, null for none, MIXED, or undefined if the field has no effect.
function sharedFormat(store, places, field) {
  const groups = formatsAmong(store, places, field);
  return groups.length > 1 ? MIXED : groups[0]?.[0];
}

function unlessRefused(act) {
  return ({ currentTarget }) => currentTarget.ariaDisabled === "true" || act();
}

// The last line of the menu of dtypes.
function customFloat(current, choose) {
  const [, exponent = 5, mantissa = 6] = /^float_e(\d+)m(\d+)$/.exec(current) ?? [];
  const fields = [
    numberField("Exponent bits", exponent, 2, 11),
    numberField("Mantissa bits", mantissa, 1, 52),
  ];
  const submit = () => {
    if (fields.every((each) => each.reportValidity()))
      choose(`float_e${fields[0].valueAsNumber}m${fields[1].valueAsNumber}`);
  };
  for (const each of fields) onEnter(each, submit);
  const words = ["exponent", fields[0], "mantissa", fields[1]];
  return html(".pe-menu-custom", words, button("Set", submit));
}

// The lines for `weights` or `inputs`. The integers' cells follow the line of scales.
function narrowFormats(store, field, { current, inUse, estimate, choose, mark }) {
  const scaled = []; // A function for each such cell, that updates it.
  const chooseScaled = (preset) =>
    scales.named(preset) ? choose(scales.named(preset)) : scales.complain();
  const change = () => scaled.forEach((update) => update());
  const scales = scalesLine(store, field, current, { change, choose: chooseScaled });

  function cell(format, label, isScaled = true) {
    const onclick = unlessRefused(() => (isScaled ? chooseScaled(format) : choose(format)));
    const control = html("button.pe-menu-cell", { role: "menuitemradio", onclick });
    const update = () => {
      const name = (isScaled && scales.named(format)) || format;
      control.ariaLabel = control.title = name;
      control.ariaChecked = String(name === current);
      replace(control, html(".pe-row", marker(store.look(format)), label), estimate(name));
      mark(control, name);
    };
    update();
    scaled.push(update);
    return control;
  }

  const families = familiesFor(store, field);
  const lines = (isInteger) =>
    families.filter((each) => each.is_integer === isInteger).map((each) => familyLine(each, cell));
  const others = inUse.filter((format) => format !== presetOf(format) && format !== current);
  const formats = Object.fromEntries(others.map((format) => [format, shortName(format)]));
  return [
    lines(true),
    scales.line,
    lines(false),
    familyLine({ title: "in use", formats }, (format, label) => cell(format, label, false)),
  ];
}

function pinnedNotice(store, members, close) {
  const pinned = members.filter((place) => store.get("pinned").includes(place));
  const onclick = () => {
    store.togglePins(pinned);
    close();
  };
  const heading = pinned.length > 1 ? "These layers are pinned" : "This layer is pinned";
  return [
    html(".pe-menu-heading", heading),
    html("button.pe-menu-item", { role: "menuitem", onclick }, "Unpin"),
  ];
}

// Pinned layers are left alone.
export function chooseFormat(store, anchor, members, field) {
  const pinned = new Set(store.get("pinned"));
  const places = members.filter((place) => !pinned.has(place));
  const affected = places.filter((place) => store.layers[place][field]);
  const spared = members.filter((place) => pinned.has(place) && store.layers[place][field]).length;
  if (!affected.length) return openMenu(anchor, (close) => pinnedNotice(store, members, close));
  const current = sharedFormat(store, places, field);
  const inUse = [...new Set(store.get("plan")[field].filter(Boolean))];

  function estimate(format) {
    const known = store.get("sensitivity");
    const drifts = known[`${format} ${field}`] ?? (field !== "inputs" && known[format]);
    const errors = drifts && affected.map((place) => Number(drifts[place]));
    const text = errors && formatErrors(errors, (each) => together(each, store.measure), "≈ ");
    const title = `The estimated ${store.errorName} from this alone, before any refining`;
    return text && html("span.pe-quiet", { title }, text);
  }

  openMenu(anchor, (close) => {
    const choose = (value) => {
      store.edit("set", { layers: places, field, value });
      close();
    };
    const { mark, note } = menuLimits(store, affected, field);
    const item = (format) => {
      const control = html(
        "button.pe-menu-item",
        {
          role: "menuitemradio",
          "aria-label": format ?? "none",
          "aria-checked": String(format === current),
          onclick: unlessRefused(() => choose(format)),
        },
        format ? marker(store.look(format)) : html("span.pe-marker"),
        html("span.pe-grow", format ?? "none"),
        estimate(format),
      );
      mark(control, format);
      return control;
    };
    const heading = `${field} of ${counted(affected.length, "layer")}${spared ? `, not ${spared} pinned` : ""}`;
    return [
      html(".pe-menu-heading", heading),
      field === "dtype"
        ? [[...new Set([...store.dtypes, ...inUse])].map(item), customFloat(current, choose)]
        : [item(null), narrowFormats(store, field, { current, inUse, estimate, choose, mark })],
      note,
    ];
  });
}
