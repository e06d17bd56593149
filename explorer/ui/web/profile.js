// Drift and memory along the layers.

import { caption, chart, layerAxis, logAxis, pointerArea, rule } from "./chart.js";
import { html, replace, svg } from "./dom.js";
import { groupedByFormat, marker, markerPath, shortName } from "./formats.js";
import { formatBytes, formatDrift, largest } from "./numbers.js";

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
  const [y, grid] = logAxis(store.everyLayer.map(drift), { ...box, top: box.top + 12 });
  const shown = store.everyLayer.filter((place) => drift(place) > 0 && drift(place) < Infinity);
  const infinite = store.everyLayer.filter((place) => drift(place) === Infinity);
  const overflowing = store.everyLayer.filter(overflows);
  const radius = Math.min(Math.max(step / 2, step > 1.5 ? 2.5 : 1.8), 3.8);
  const line = shown.map(
    (place, slot) => `${shown[slot - 1] === place - 1 ? "L" : "M"}${x(place)},${y(drift(place))}`,
  );
  const isExact = !shown.length && !infinite.length;
  return [
    isExact
      ? caption(
          (box.left + box.right) / 2,
          (box.top + box.bottom) / 2 + 3,
          "No drift: choose a narrower format",
          "middle",
        )
      : grid,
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

function barShapes(store, { x, step }, box, title, sizes, formats) {
  const most = largest(sizes);
  const width = Math.max(step * 0.8, 1.5);
  const bar = (place) =>
    `M${x(place) - width / 2},${box.bottom}h${width}v${-Math.max((sizes[place] / most) * (box.bottom - box.top), 0.7)}h${-width}z`;
  return [
    rule(box.left, box.bottom, box.right, box.bottom),
    byFormat(
      store,
      formats,
      store.everyLayer.filter((place) => sizes[place]),
      bar,
    ),
    caption(box.left - 4, box.top + 8, most ? formatBytes(most) : "", "end"),
    caption(box.left - 4, box.top + 19, title, "end", "pe-strong"),
  ];
}

export function profile(store) {
  const legend = html(".pe-legend");
  store.watch("figures", () => {
    const { format, dtype, overflows } = store.get("figures");
    const entries = [...new Set([...dtype, ...format])].map((name) =>
      html("span", marker(store.look(name)), shortName(name)),
    );
    replace(
      legend,
      html("b.pe-grow", "Drift and memory"),
      entries,
      overflows.some(Boolean) && html("span.pe-alarm", "▲ overflow"),
    );
  });
  const plot = chart(store, "pe-profile", "figures selected", (width, height) => {
    const figures = store.get("figures");
    const box = { left: 52, right: width - 2, top: 6, bottom: height - 14 };
    const strip = Math.max(Math.round(height / 6), 26);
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
