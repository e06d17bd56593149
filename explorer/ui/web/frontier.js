// Memory against drift, for the plans that a search or the user has run.

import { caption, chart, linearScale, logAxis, rule, showTip } from "./chart.js";
import { html, replace, svg } from "./dom.js";
import { markerPath, shortName } from "./formats.js";
import { formatBytes, formatDrift, largest } from "./numbers.js";

const SOURCES = {
  tried: "Your try",
  frontier: "Found by the search",
  uniform: "One format throughout",
};

function byteTicks(most) {
  const unit = 10 ** Math.floor(Math.log10(most / 2));
  const step = unit * [1, 2, 5, 10].find((factor) => most / (unit * factor) <= 5);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, count) => count * step);
}

function frontierShapes(store, width, height) {
  const sources = store.get("frontier");
  const points = Object.keys(SOURCES).flatMap((source) =>
    sources[source].map((point) => ({ ...point, source, drift: Number(point.drift) })),
  );
  const box = { left: 52, right: width - 16, top: 8, bottom: height - 16 };
  const most = 1.05 * (largest(points.map((point) => point.bytes)) || 10);
  const x = linearScale(0, most, box.left, box.right);
  // A logarithmic axis has no place for 0 or infinity, so each gets a line of its own.
  const hasBroken = points.some((point) => !Number.isFinite(point.drift));
  const [ofDrift, grid] = logAxis(
    points.map((point) => point.drift),
    { ...box, top: box.top + (hasBroken ? 16 : 0), bottom: box.bottom - 20 },
  );
  const y = (drift) =>
    drift === 0 ? box.bottom - 4 : Number.isFinite(drift) ? ofDrift(drift) : box.top;

  function shape(point) {
    const [cx, cy] = [x(point.bytes), y(point.drift)];
    const lines = [
      SOURCES[point.source],
      `${formatBytes(point.bytes)}, drift ${formatDrift(point.drift)}`,
      point.plan,
    ];
    const apply = () => store.edit("apply", { key: point.key });
    const attributes = {
      class: `pe-point pe-${point.source}`,
      role: "button",
      tabindex: 0,
      "aria-label": lines.join(". "),
      "aria-current": point.current,
      onclick: apply,
      onkeydown: (event) => event.key === "Enter" && apply(),
      onpointermove: (event) => showTip(event, lines),
    };
    const isUniform = point.source === "uniform";
    return [
      isUniform && caption(cx + 9, cy - 3, shortName(point.label)),
      point.current && svg("circle", { cx, cy, r: 8.5, class: "pe-ring" }),
      isUniform
        ? svg("path", {
            ...attributes,
            d: markerPath(point.look, cx, cy, 6),
            fill: point.look.colour,
          })
        : svg("circle", { ...attributes, cx, cy, r: 3.5 }),
    ];
  }

  const line = points
    .filter((point) => point.source === "frontier")
    .map((point) => `${x(point.bytes)},${y(point.drift)}`);
  return [
    points.some((point) => point.drift !== 0)
      ? grid
      : caption(width / 2, height / 2 - 12, "Each plan that you try appears here", "middle"),
    rule(box.left, y(0), box.right, y(0)),
    caption(box.left - 4, y(0) + 3, "0", "end"),
    hasBroken && caption(box.left - 4, box.top + 3, "∞", "end", "pe-alarm"),
    byteTicks(most).map(
      (bytes) => bytes > 0 && caption(x(bytes), height - 3, formatBytes(bytes), "middle"),
    ),
    svg("polyline", { points: line.join(" "), class: "pe-curve" }),
    points.map(shape),
  ];
}

export function frontier(store) {
  const legend = html(".pe-legend");
  store.watch("frontier", () => {
    const searched = store.get("frontier").frontier.length > 0;
    replace(
      legend,
      html("span.pe-grow", "Drift against size: click to apply"),
      html("span", "○ tried"),
      searched && html("span", "● searched"),
    );
  });
  return [
    chart(store, "pe-tradeoff", "frontier", (...size) => frontierShapes(store, ...size)),
    legend,
  ];
}
