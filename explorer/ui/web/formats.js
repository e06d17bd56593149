// A format's marker, and the menu in which one is chosen.

import { button, html, svg } from "./dom.js";
import { openMenu } from "./menu.js";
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
  return format
    .replace(/^float8_(e\dm\d).*/, "fp8 $1")
    .replace("float_", "")
    .replace("_g", " g");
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

function numberField(label, value, min, max) {
  return html("input.pe-field", {
    type: "number",
    "aria-label": label,
    title: label,
    value,
    min,
    max,
    required: "",
  });
}

// A line of the menu for the formats that take numbers.
function customFormat(field, current, choose) {
  const [, exponent = 5, mantissa = 6] = /^float_e(\d+)m(\d+)$/.exec(current) ?? [];
  const [, size = 64] = /^int4_g(\d+)$/.exec(current) ?? [];
  const isDtype = field === "dtype";
  const fields = isDtype
    ? [numberField("Exponent bits", exponent, 2, 11), numberField("Mantissa bits", mantissa, 1, 52)]
    : [numberField("Group size", size, 1, 999999999)];
  const submit = () => {
    const [first, second] = fields.map((each) => each.valueAsNumber);
    if (fields.every((each) => each.reportValidity()))
      choose(isDtype ? `float_e${first}m${second}` : `int4_g${first}`);
  };
  for (const each of fields)
    each.addEventListener(
      "keydown",
      (event) => event.key === "Enter" && !event.shiftKey && (event.preventDefault(), submit()),
    );
  const words = isDtype
    ? ["exponent", fields[0], "mantissa", fields[1]]
    : ["int4 in groups of", fields[0]];
  return html(".pe-menu-custom", words, button("Set", submit));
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
  const inUse = store.get("plan")[field].filter(Boolean);
  const offered = new Set([
    ...(field === "dtype" ? store.dtypes : [null, ...store.narrow]),
    ...inUse,
  ]);

  function estimate(format) {
    const known = store.get("sensitivity");
    const drifts = known[`${format} ${field}`] ?? (field !== "inputs" && known[format]);
    const errors = drifts && affected.map((place) => Number(drifts[place]));
    const text = errors && formatErrors(errors, together, "≈ ");
    return text && html("span.pe-quiet", { title: "The estimated drift from this alone" }, text);
  }

  openMenu(anchor, (close) => {
    const choose = (value) => {
      store.edit("set", { layers: places, field, value });
      close();
    };
    const item = (format) =>
      html(
        "button.pe-menu-item",
        {
          role: "menuitemradio",
          "aria-label": format ?? "none",
          "aria-checked": String(format === current),
          onclick: () => choose(format),
        },
        format ? marker(store.look(format)) : html("span.pe-marker"),
        html("span.pe-grow", format ?? "none"),
        estimate(format),
      );
    const heading = `${field} of ${counted(affected.length, "layer")}${spared ? `, not ${spared} pinned` : ""}`;
    return [
      html(".pe-menu-heading", heading),
      [...offered].map(item),
      customFormat(field, current, choose),
    ];
  });
}
