// Drift and memory along the layers.

import { caption, chart, decades, layerAxis, logAxis, pointerArea, rule } from "./chart.js";
import { html, replace, svg } from "./dom.js";
import { groupedByFormat, marker, markerPath, shortName } from "./formats.js";
import { formatBytes, formatDrift, largest } from "./numbers.js";

const OUTLIER = 5; // How many times the ninth decile a bar may be before it is cut short.

// One path for all the layers of a format keeps a large model quick. The rarest lie on top.
function byFormat(store, formats, places, outline) {
  return groupedByFormat(formats, places).map(([format, members]) => {
    const look = store.look(format);
    const d = members.map((place) => outline(place, look)).join("");
    return svg("path", { d, fill: look.colour, "data-format": format });
  });
}

function driftShapes(store, { x, step }, box) {
  const [drift, overflows] = [store.column("drift"), store.column("overflows")];
  const [y, grid] = logAxis(decades(store.everyLayer.map(drift)), { ...box, top: box.top + 12 });
  const shown = store.everyLayer.filter((place) => drift(place) > 0 && drift(place) < Infinity);
  const infinite = store.everyLayer.filter((place) => drift(place) === Infinity);
  const unmeasured = store.everyLayer.filter((place) => Number.isNaN(drift(place)));
  const overflowing = store.everyLayer.filter(overflows);
  const radius = Math.min(Math.max(step / 2, step > 1.5 ? 2.5 : 1.8), 3.8);
  const line = shown.map(
    (place, slot) => `${shown[slot - 1] === place - 1 ? "L" : "M"}${x(place)},${y(drift(place))}`,
  );
  const column = (place) => {
    const width = Math.max(step, 2);
    return `M${x(place) - width / 2},${box.top}h${width}V${box.bottom}h${-width}z`;
  };
  const note = unmeasured.length
    ? "Shaded layers are unmeasured"
    : "No drift: choose a narrower format";
  const [centre, middle] = [(box.left + box.right) / 2, (box.top + box.bottom) / 2];
  return [
    svg("path", { d: unmeasured.map(column).join(""), class: "pe-unmeasured" }),
    shown.length || infinite.length ? grid : caption(centre, middle + 3, note, "middle"),
    svg("path", { d: line.join(""), class: "pe-curve" }),
    byFormat(store, store.get("figures").format, shown, (place, look) =>
      markerPath(look, x(place), y(drift(place)), radius),
    ),
    infinite.length > 0 && caption(box.left - 4, box.top + 3, "∞", "end", "pe-alarm"),
    svg("path", {
      d: infinite
        .map((place) => `M${x(place) - step / 2},${box.top + 1}h${step}v2h${-step}z`)
        .join(""),
      class: "pe-alarm",
    }),
    svg("path", {
      d: overflowing.map((place) => `M${x(place)},${box.top - 3}l4,8h-8z`).join(""),
      class: "pe-alarm",
    }),
  ];
}

// Returns the size at which an axis ends. An embedding would flatten all other bars.
function barCeiling(sizes) {
  const sorted = sizes.filter(Boolean).sort((a, b) => a - b);
  const usual = sorted[Math.floor(0.9 * (sorted.length - 1))];
  return sorted.findLast((size) => size <= OUTLIER * usual) ?? 0;
}

// A bar beyond the ceiling is broken off, and the largest of those has its size beside it.
function barShapes(store, { x, step }, box, title, sizes, formats) {
  const ceiling = barCeiling(sizes);
  const present = store.everyLayer.filter((place) => sizes[place]);
  const cut = present.filter((place) => sizes[place] > ceiling);
  const top = box.top + (cut.length ? 9 : 0);
  const width = Math.max(step * 0.8, 1.5);
  const block = (place, from, height, across = width) =>
    `M${x(place) - across / 2},${from}h${across}v${-height}h${-across}z`;
  const wide = Math.max(width, 3);
  const bar = (place) =>
    sizes[place] > ceiling
      ? block(place, box.bottom, box.bottom - top, wide) + block(place, top - 3, 6, wide)
      : block(place, box.bottom, Math.max((sizes[place] / ceiling) * (box.bottom - top), 0.7));
  const most = largest(sizes);
  const at = x(sizes.indexOf(most));
  const side = at < (box.left + box.right) / 2 ? 1 : -1;
  const cutLabel = `${cut.length > 1 ? "up to " : ""}${formatBytes(most || 0)}`;
  return [
    rule(box.left, box.bottom, box.right, box.bottom),
    svg("g", { class: `pe-${title}` }, byFormat(store, formats, present, bar)),
    cut.length > 0 &&
      caption(at + side * (wide / 2 + 3), top - 2, cutLabel, side > 0 ? "start" : "end"),
    caption(box.left - 4, top + 6, ceiling ? formatBytes(ceiling) : "", "end"),
    caption(box.left - 4, top + 17, title, "end", "pe-strong"),
  ];
}

export function profile(store) {
  const legend = html(".pe-legend");
  store.watch("figures", () => {
    const { format, dtype, overflows, drift } = store.get("figures");
    const entries = [...new Set([...dtype, ...format])].map((name) =>
      html("span", marker(store.look(name)), shortName(name)),
    );
    replace(
      legend,
      html("b.pe-grow", "Drift and memory"),
      entries,
      overflows.some(Boolean) && html("span.pe-alarm", "▲ overflow"),
      drift.includes("NaN") && html("span.pe-unknown", "▮ unmeasured"),
    );
  });
  const plot = chart(store, "pe-profile", "figures selected", (width, height) => {
    const figures = store.get("figures");
    const box = { left: 52, right: width - 2, top: 6, bottom: height - 14 };
    const strip = Math.max(Math.round(height / 5), 32);
    const [upper, lower] = [box.bottom - 2 * strip, box.bottom - strip];
    const axis = layerAxis(store, box);
    const describe = (offset) => {
      const place = axis.layerAt(offset);
      const memory = `${formatBytes(figures.bytes[place])} of weights, ${formatBytes(figures.output_bytes[place])} of output`;
      return [
        store.layers[place].path,
        `${figures.format[place]}, drift ${formatDrift(Number(figures.drift[place]))}`,
        memory,
      ];
    };
    return [
      axis.shapes,
      driftShapes(store, axis, { ...box, bottom: upper - 4 }),
      barShapes(
        store,
        axis,
        { ...box, top: upper + 4, bottom: lower },
        "weights",
        figures.bytes,
        figures.stored,
      ),
      barShapes(
        store,
        axis,
        { ...box, top: lower + 4 },
        "output",
        figures.output_bytes,
        figures.dtype,
      ),
      store.layers.length > 0 &&
        pointerArea(box, describe, (offset) => store.reveal(axis.layerAt(offset))),
    ];
  });
  return html(".pe-plots", legend, plot);
}
