// One row of the table. It is updated in place, so that a result which arrives loses no click.

import { figureOf } from "./columns.js";
import { html, replace, replaceIfChanged, svg } from "./dom.js";
import { FIELDS, MIXED, formatsAmong, marker, shortName } from "./formats.js";
import { counted, formatShape, total } from "./numbers.js";
import { describeRefined, refinedMark } from "./refined.js";

export const INDENT = 12;
const PIN = "M4 1h4v1l-.6.4v2.4L9.5 7v1h-3v3l-.5 1-.5-1V8h-3V7l2.1-2.2V2.4L4 2z";
const UNMEASURED_HINTS = {
  layer: "Nothing could be compared: no sample reached it, or the reference is all zero or NaN",
  container: "Nothing could be compared in some of its layers",
};

function describeLayer({ path, kind, shape }) {
  return `${path}\n${kind}, with an output of shape ${formatShape(shape)}`;
}

// A bar of each format's share of the layers.
function mixture(store, groups) {
  const all = total(groups.map(([, members]) => members.length));
  let passed = 0;
  const stops = groups.map(([format, members]) => {
    const colour = format ? store.look(format).colour : "var(--pe-line)";
    return `${colour} 0 ${(100 * (passed += members.length)) / all}%`;
  });
  return `linear-gradient(to right, ${stops.join(", ")})`;
}

function showFormat(store, chip, groups) {
  const format = groups.length > 1 ? MIXED : groups[0]?.[0];
  const counts = groups.map(([each, members]) => `${members.length} ${each ?? "none"}`);
  chip.title = format === MIXED ? counts.join(", ") : (format ?? "");
  if (format === MIXED) chip.style.setProperty("--pe-mixture", mixture(store, groups));
  chip.style.visibility = format === undefined ? "hidden" : "";
  if (format === undefined || chip.dataset.format === (format ?? "none")) return;
  const look = format && format !== MIXED && store.look(format);
  chip.dataset.format = format ?? "none";
  chip.style.setProperty("--pe-colour", look ? look.colour : "var(--pe-paper)");
  replace(chip, look && marker(look), html("span", shortName(format ?? "–")));
}

// `on` has the row's handlers: select(event), fold(), pin() and choose(field, chip).
export function createRow(store, row, on) {
  const control = (selector, attributes, handle, ...children) => {
    const onclick = (event) => {
      event.stopPropagation();
      handle(event.currentTarget);
    };
    return html(selector, { tabindex: -1, onclick, ...attributes }, children);
  };
  const twisty =
    row.is_group && on.fold
      ? control("button.pe-twisty", { "aria-label": `Fold ${row.path}` }, on.fold)
      : html("span.pe-twisty");
  const label = html("bdi");
  const layer = row.is_group ? null : store.layers[row.members[0]];
  const kind = html("span", !layer || row.label.startsWith(layer.kind) ? "" : layer.kind);
  const pin = control(
    "button.pe-pin",
    {
      "aria-label": `Pin ${row.path}`,
      title: "Pin: it keeps its formats until it is unpinned (P)",
    },
    on.pin,
    svg("svg", { viewBox: "0 0 12 12" }, svg("path", { d: PIN })),
  );
  const refined = refinedMark({ role: "img" });
  refined.classList.add("pe-measured");
  const name = html(
    ".pe-name",
    { role: "rowheader", title: layer ? describeLayer(layer) : row.path },
    twisty,
    html("span.pe-label", label),
    html("span.pe-kind", kind),
    refined,
    pin,
  );
  const chips = FIELDS.map((field) =>
    control(
      "button.pe-chip",
      { "aria-label": `${field} of ${row.path}`, "aria-haspopup": "menu" },
      (chip) => on.choose(field, chip),
    ),
  );
  const figures = html(".pe-figures");
  const line = html(
    row.is_group ? ".pe-line.pe-group" : ".pe-line.pe-layer",
    { role: "row", "data-path": row.path, onclick: on.select },
    name,
    chips,
    figures,
  );

  function figure(column, members) {
    const { value, text, tone } = figureOf(store, column, members, layer);
    const title = tone === "unmeasured" ? UNMEASURED_HINTS[layer ? "layer" : "container"] : text;
    const cell = html(`.pe-figure.pe-${column.name}`, { role: "gridcell", title }, text);
    cell.dataset.tone = tone;
    cell.style.width = `${column.width}px`;
    // A bar from 1e-8, about float32's own rounding, to 1.
    if (column.name === "drift" && value)
      cell.style.setProperty("--pe-bar", Math.min(Math.max(1 + Math.log10(value) / 8, 0), 1));
    return cell;
  }

  let drawnFrom = []; // A click changes no figure, and they take most of a row's time.

  function drawFigures(members, columns) {
    const traits = ["figures", "own", "sensitivity"].map(store.get);
    const sources = [
      ...traits,
      store.probed,
      store.matching,
      columns.map((c) => c.name + c.width).join(),
    ];
    if (sources.every((source, slot) => source === drawnFrom[slot])) return;
    drawnFrom = sources;
    refined.ariaLabel = refined.title = describeRefined(store, members, row.is_group);
    refined.hidden = !refined.title;
    replaceIfChanged(
      figures,
      columns.map((column) => figure(column, members)),
    );
  }

  function update({ members, text, depth, columns, pinned, isFolded, isCursor }) {
    const share = (set) => members.filter((place) => set.has(place)).length / members.length;
    replaceIfChanged(label, [text]);
    if (row.is_group && on.fold) {
      replaceIfChanged(kind, [counted(members.length, "layer")]);
      twisty.setAttribute("aria-expanded", String(!isFolded));
    }
    name.style.paddingLeft = `${INDENT * depth}px`;
    pin.setAttribute(
      "aria-pressed",
      share(pinned) === 1 ? "true" : share(pinned) ? "mixed" : "false",
    );
    line.setAttribute("aria-selected", String(share(store.selected) === 1));
    line.classList.toggle("pe-holds-selected", Boolean(isFolded && share(store.selected)));
    line.classList.toggle("pe-cursor", Boolean(isCursor));
    FIELDS.forEach((field, slot) =>
      showFormat(store, chips[slot], formatsAmong(store, members, field)),
    );
    drawFigures(members, columns);
  }

  return { line, chips, update };
}
