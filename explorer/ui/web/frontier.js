// Memory against drift, for the plans that a search or the user has run: a plot, and a list.

import { caption, chart, decades, logAxis, pointerArea, rule } from "./chart.js";
import { html, replace, svg } from "./dom.js";
import { marker, markerPath, shortName } from "./formats.js";
import { formatBytes, formatDrift } from "./numbers.js";
import { measuredOn, refinedMark } from "./refined.js";

const SOURCES = {
  uniform: "One format throughout",
  frontier: "Found by the search",
  tried: "Your try",
};
const POINT_GAP = 8; // Between two points, in pixels, if there is room.
const LINE_GAP = 14;
const CAPTION_LETTER = 5.5; // About the width of one.
const REACH = 14; // How far from a point a click may be.

function isSamePlan(a, b) {
  return a.bytes === b.bytes && Number(a.error) === Number(b.error) && a.plan === b.plan;
}

// Returns the plans from the smallest. One that is both uniform and on the frontier counts once.
function knownPlans(store) {
  const sources = store.get("frontier");
  const isUniform = (point) => sources.uniform.some((other) => isSamePlan(point, other));
  const listed = { ...sources, frontier: sources.frontier.filter((point) => !isUniform(point)) };
  return Object.keys(SOURCES)
    .flatMap((source) =>
      listed[source].map((point) => ({ ...point, source, error: Number(point.error) })),
    )
    .sort((a, b) => a.bytes - b.bytes || a.error - b.error || 0);
}

function describePlan(store, { source, bytes, error, plan, refined, samples }) {
  const basis = refined ? [`Refined, ${measuredOn(store, samples)}`] : [];
  return [SOURCES[source], `${formatBytes(bytes)}, ${store.errorName} ${formatDrift(error)}`, plan, ...basis];
}

// A search's plans crowd around its budget. So the axis is logarithmic from the smallest size to
// the largest, with a gap added after each point, and its labels are the points' own.
function sizeAxis(points, { left, right, bottom }) {
  const gap = Math.min(POINT_GAP, (0.8 * (right - left)) / points.length);
  const rest = right - left - gap * (points.length - 1);
  const power = ({ bytes }) => Math.log1p(bytes) - Math.log1p(points[0].bytes);
  const x = (point) =>
    left + gap * points.indexOf(point) + rest * (power(point) / power(points.at(-1)) || 0);
  let free = -Infinity;
  const labels = points.map((point) => {
    if (x(point) < free) return null;
    free = x(point) + 48;
    return [
      rule(x(point), bottom, x(point), bottom + 3),
      caption(x(point), bottom + 13, formatBytes(point.bytes), "middle"),
    ];
  });
  return [x, labels];
}

// A logarithmic axis has no place for 0, infinity or the unmeasured, so each gets its own line.
function driftAxis(points, box) {
  const drifts = points.map((point) => point.error);
  const lines = new Map([[0, [box.bottom, "0"]]]);
  const beyond = [
    [NaN, "?", "pe-unknown"],
    [Infinity, "∞", "pe-alarm"],
  ].filter(([value]) => drifts.includes(value));
  beyond.forEach(([value, ...label], slot) =>
    lines.set(value, [box.top + slot * LINE_GAP, ...label]),
  );
  const top = box.top + beyond.length * LINE_GAP;
  // With a single decade, a large drift would lie beside 0.
  const [low, high] = decades(drifts);
  const [ofDrift, grid] = logAxis([Math.min(low, high - 3), high], {
    ...box,
    top,
    bottom: box.bottom - LINE_GAP,
  });
  const shapes = [
    drifts.some((drift) => !lines.has(drift)) && grid,
    [...lines.values()].map(([y, text, className]) => [
      rule(box.left, y, box.right, y),
      caption(box.left - 4, y + 4, text, "end", className),
    ]),
  ];
  return [(drift) => lines.get(drift)?.[0] ?? ofDrift(drift), shapes];
}

function pointShapes(point, cx, cy, isAtRight) {
  const attributes = { class: `pe-point pe-${point.source}`, "data-key": point.key };
  const ring = point.current && svg("circle", { cx, cy, r: 6.5, class: "pe-ring" });
  const [offset, anchor] = isAtRight ? [-7, "end"] : [7, "start"];
  const mark = point.refined && caption(cx + offset, cy + 11, "R", anchor);
  if (point.source !== "uniform")
    return [ring, mark, svg("circle", { ...attributes, cx, cy, r: 3 })];
  return [
    ring,
    svg("path", { ...attributes, d: markerPath(point.look, cx, cy, 5), fill: point.look.colour }),
  ];
}

// Puts each uniform plan's name at a free corner of its point. With none, only the list has it.
function pointLabels(points, at, { left, right }) {
  const taken = points.map(at).map(([x, y]) => ({ start: x - 4, end: x + 4, y }));
  const isFree = ({ start, end, y }) =>
    start >= left &&
    end <= right &&
    !taken.some((other) => start < other.end && other.start < end && Math.abs(other.y - y) < 9);
  const uniform = points.filter(({ source }) => source === "uniform");
  return uniform.map((point) => {
    const [[x, y], text] = [at(point), shortName(point.label)];
    const width = text.length * CAPTION_LETTER;
    const corners = [x + 7, x - 7 - width].flatMap((start) =>
      [y - 9, y + 9].map((middle) => ({ start, end: start + width, y: middle })),
    );
    const corner = corners.find(isFree);
    if (corner) taken.push(corner);
    return corner && caption(corner.start, corner.y + 4, text, "start");
  });
}

// `on` has aim(point or nothing) and apply(point).
function frontierShapes(store, on, width, height) {
  const points = knownPlans(store);
  const box = { left: 36, right: width - 2, top: 8, bottom: height - 16 };
  const [x, sizeLabels] = sizeAxis(points, { ...box, left: box.left + 12, right: box.right - 22 });
  const [y, grid] = driftAxis(points, box);

  function nearest(atX, atY) {
    const distance = (point) => Math.hypot(x(point) - atX, y(point.error) - atY);
    const near = points.filter((point) => distance(point) <= REACH);
    return near.sort((a, b) => distance(a) - distance(b))[0];
  }

  const describe = (...at) => {
    const point = nearest(...at);
    on.aim(point);
    return point && describePlan(store, point);
  };
  const choose = (...at) => nearest(...at) && on.apply(nearest(...at));
  const line = points
    .filter((point) => store.get("frontier").frontier.some((found) => isSamePlan(point, found)))
    .map((point) => `${x(point)},${y(point.error)}`);
  const area = pointerArea(
    { left: 0, right: width, top: 0, bottom: height },
    describe,
    choose,
    svg("polyline", { points: line.join(" "), class: "pe-curve" }),
    points.map((each) => pointShapes(each, x(each), y(each.error), x(each) > width - 60)),
    pointLabels(points, (each) => [x(each), y(each.error)], box),
  );
  const isBare = points.every((point) => point.error === 0);
  const invitation = caption(
    width / 2,
    height / 2 - 6,
    "Each plan that you try appears here",
    "middle",
  );
  return [isBare && invitation, grid, sizeLabels, area];
}

function planLine(store, point, on) {
  const share = ([format, count]) => html("span", marker(store.look(format)), String(count));
  const attributes = {
    "data-key": point.key,
    "aria-label": describePlan(store, point).join(". "),
    "aria-current": String(point.current),
    title: describePlan(store, point).join("\n"),
    onclick: () => on.apply(point),
    onpointerenter: () => on.aim(point),
  };
  return html(
    "button",
    attributes,
    point.source === "uniform"
      ? marker(point.look)
      : html("span", point.source === "tried" ? "○" : "●"),
    html("span.pe-size", formatBytes(point.bytes)),
    html(Number.isNaN(point.error) ? "span.pe-unknown" : "span", formatDrift(point.error)),
    html("span.pe-legend", point.label || point.formats.map(share), point.refined && refinedMark()),
  );
}

export function frontier(store) {
  const on = {
    apply: (point) => store.edit("apply", { key: point.key }),
    aim(point) {
      plot.style.cursor = point ? "pointer" : "";
      for (const part of [plot, list])
        for (const each of part.querySelectorAll("[data-key]"))
          each.classList.toggle("pe-aimed", each.dataset.key === point?.key);
    },
  };
  const legend = html(".pe-legend");
  const list = html(".pe-points", { role: "group", "aria-label": "Plans by size" });
  const plot = chart(store, "pe-tradeoff", "frontier", (...size) =>
    frontierShapes(store, on, ...size),
  );
  for (const part of [plot, list]) part.addEventListener("pointerleave", () => on.aim());

  function showCurrent() {
    const line = list.querySelector("[aria-current=true]");
    if (!line) return;
    const lowest = line.offsetTop + line.offsetHeight - list.clientHeight;
    list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), line.offsetTop);
  }

  store.watch("frontier", () => {
    const points = knownPlans(store);
    replace(
      legend,
      html("span.pe-grow", `${store.measure === "kl" ? "KL" : "Drift"} by size: click to apply`),
      html("span", "○ tried"),
      store.get("frontier").frontier.length > 0 && html("span", "● found"),
      points.some((point) => point.refined) && html("span", refinedMark(), "refined"),
      points.some((point) => Number.isNaN(point.error)) && html("span.pe-unknown", "? unmeasured"),
    );
    const focused = list.querySelector(":focus")?.dataset.key;
    const lines = points.map((point) => planLine(store, point, on));
    replace(list, lines);
    lines.find((line) => line.dataset.key === focused)?.focus({ preventScroll: true });
    setTimeout(showCurrent); // After the frame, when it needs no layout of its own.
  });
  store.onResize(list, showCurrent);
  return [legend, plot, list];
}
