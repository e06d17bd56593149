// The sensitivity of each layer to each format.

import { caption, chart, decades, layerAxis, linearScale, pointerArea } from "./chart.js";
import { button, html, placeholder, replace, svg } from "./dom.js";
import { FIELDS, shortName } from "./formats.js";
import { formatDrift } from "./numbers.js";
import { taskStatus } from "./status.js";

const SHADED_DECADES = 4;

// The theme gives three colours, whose lightness alone tells them apart.
function heatColour(strength) {
  const [from, to, share] =
    strength < 0.5 ? ["cold", "warm", 2 * strength] : ["warm", "hot", 2 * strength - 1];
  return `color-mix(in oklab, var(--pe-${from}), var(--pe-${to}) ${Math.round(100 * Math.max(share, 0))}%)`;
}

function shadedRange(store) {
  const [low, high] = decades(Object.values(store.get("sensitivity")).flat().map(Number));
  return [Math.max(low, high - SHADED_DECADES), high];
}

function heatShapes(store, width, height) {
  const known = Object.entries(store.get("sensitivity"));
  const box = {
    left: Math.max(52, ...known.map(([name]) => 6.4 * shortName(name).length + 6)),
    right: width - 2,
    top: 2,
    bottom: height - 14,
  };
  const axis = layerAxis(store, box);
  const pitch = (box.bottom - box.top) / known.length;
  const strength = linearScale(...shadedRange(store), 0, 1);
  const rowAt = (y) =>
    known[Math.min(Math.max(Math.floor((y - box.top) / pitch), 0), known.length - 1)];
  const probe = (name) => {
    store.probed = name;
    store.emit("probed");
  };
  const rows = known.map(([name, drifts], row) => {
    const y = box.top + row * pitch;
    const cells = drifts.map(Number).map((drift, place) => {
      const cell = {
        x: axis.x(place - 0.5),
        y: y + 2,
        width: axis.step,
        height: Math.max(pitch - 4, 1),
      };
      const flag = { ...cell, width: Math.max(axis.step, 2), height: pitch / 3 };
      if (drift === Infinity) return svg("rect", { ...flag, class: "pe-alarm" });
      if (Number.isNaN(drift))
        return svg("rect", { ...flag, y: y + pitch / 3, class: "pe-unknown" });
      return (
        drift > 0 &&
        svg("rect", {
          ...cell,
          class: "pe-heat",
          style: `fill: ${heatColour(strength(Math.log10(drift)))}`,
        })
      );
    });
    const label = caption(
      box.left - 4,
      y + pitch / 2 + 3,
      shortName(name),
      "end",
      name === store.probed ? "pe-choice pe-strong" : "pe-choice",
    );
    label.addEventListener("click", () => probe(name));
    return [cells, label];
  });
  const describe = (x, y) => {
    const [[name, drifts], place] = [rowAt(y), axis.layerAt(x)];
    const drift = Number(drifts[place]);
    return [
      store.layers[place].path,
      drift === Infinity
        ? `does not fit ${name}`
        : `${store.errorName} ${formatDrift(drift)} if only this is ${name}`,
    ];
  };
  const choose = (x, y) => {
    probe(rowAt(y)[0]);
    store.reveal(axis.layerAt(x));
  };
  return [axis.shapes, rows, pointerArea(box, describe, choose)];
}

// Whether the plan has a format of which no sensitivity is known.
function hasUnknownFormats(store) {
  const known = store.get("sensitivity");
  const isKnown = (format, field) =>
    !format ||
    format === store.reference ||
    `${format} ${field}` in known ||
    (field !== "inputs" && format in known);
  return FIELDS.some((field) => store.get("plan")[field].some((format) => !isKnown(format, field)));
}

export function heatmap(store) {
  const start = (text, className) =>
    button(text, () => store.send("sensitivity"), "It takes a few backward passes", className);
  const [first, more] = [
    start("Estimate sensitivities", ".pe-primary"),
    start("Add the plan's formats"),
  ];
  const invitation = placeholder(
    "See how much each layer would cost in each format, before you try it.",
    first,
  );
  const scale = html(".pe-legend.pe-scale");
  const plot = chart(
    store,
    "pe-heatmap",
    "sensitivity probed selected",
    (...size) => store.probed && heatShapes(store, ...size),
  );
  const foot = html(".pe-row.pe-wrap", scale, more);
  store.watch("sensitivity task plan", () => {
    const [low, high] = shadedRange(store);
    const drifts = Object.values(store.get("sensitivity")).flat();
    replace(
      scale,
      `Output ${store.errorName} 1e${low}`,
      html("span.pe-ramp"),
      `1e${high}`,
      drifts.includes("Infinity") && html("span.pe-alarm", "▀ does not fit"),
      drifts.includes("NaN") && html("span.pe-unknown", "▬ unmeasured"),
    );
    invitation.hidden = Boolean(store.probed);
    plot.hidden = foot.hidden = !store.probed;
    more.hidden = !hasUnknownFormats(store);
    first.disabled = more.disabled = Boolean(store.get("task").running);
  });
  return [invitation, plot, foot, taskStatus(store, ["sensitivity"])];
}
