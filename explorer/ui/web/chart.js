// What the plots share. They are SVG, so that they follow the theme and answer to clicks.

import { html, replace, svg } from "./dom.js";

// Calls `draw(width, height)` for a plot's shapes, whenever its size or the named things change.
export function chart(store, className, names, draw) {
  const canvas = svg("svg", {});
  const root = html(`.pe-chart.${className}`, canvas);
  const redraw = store.watch(
    names,
    () => root.clientWidth && replace(canvas, draw(root.clientWidth, root.clientHeight)),
  );
  store.onResize(root, redraw);
  return root;
}

export function linearScale(low, high, start, end) {
  return (value) => start + ((value - low) / (high - low)) * (end - start);
}

// Returns the powers of ten just around the positive, finite values.
export function decades(values) {
  const powers = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  if (!powers.length) return [-6, -2];
  return [
    Math.floor(powers.reduce((a, b) => Math.min(a, b))),
    Math.floor(powers.reduce((a, b) => Math.max(a, b))) + 1,
  ];
}

export function caption(x, y, text, anchor = "start", className = "") {
  return svg("text", { x, y, "text-anchor": anchor, class: className }, text);
}

export function rule(x1, y1, x2, y2, className = "pe-grid") {
  return svg("line", { x1, y1, x2, y2, class: className });
}

// Returns a logarithmic scale between two powers of ten, with its grid lines and labels.
export function logAxis([low, high], { left, right, top, bottom }) {
  const ofPower = linearScale(low, high, bottom, top);
  const step = Math.ceil((high - low) / Math.max(Math.floor((bottom - top) / 18), 1));
  const shapes = [];
  for (let power = Math.floor(high); power >= low; power -= step) {
    shapes.push(
      rule(left, ofPower(power), right, ofPower(power)),
      caption(left - 4, ofPower(power) + 3, `1e${power}`, "end"),
    );
  }
  return [(value) => ofPower(Math.log10(value)), shapes];
}

// Lays the layers along x: bands named after their containers, and marks for the selected.
export function layerAxis(store, { left, right, top, bottom }) {
  const count = store.layers.length;
  const x = linearScale(-0.5, count - 0.5, left, right);
  const step = (right - left) / count;
  const band = (start, stop, className, least = 0) => {
    const width = Math.max((stop - start) * step, least);
    return svg("rect", {
      x: x((start + stop - 1) / 2) - width / 2,
      y: top,
      width,
      height: bottom - top,
      class: className,
    });
  };
  const shapes = store.sections.map(([name, start, stop], place) => {
    const fitting = [name, name.split(".").at(-1)].find(
      (text) => text.length * 5.6 < (stop - start) * step,
    );
    return [
      place % 2 === 1 && band(start, stop, "pe-band"),
      fitting && caption(x((start + stop - 1) / 2), bottom + 11, fitting, "middle"),
    ];
  });
  for (const start of store.selected) {
    if (store.selected.has(start - 1)) continue;
    let stop = start;
    while (store.selected.has(stop)) stop += 1;
    shapes.push(band(start, stop, "pe-mark", 3));
  }
  const layerAt = (offset) => Math.min(Math.max(Math.floor((offset - left) / step), 0), count - 1);
  return { x, step, shapes, layerAt };
}

// Returns a clear rectangle behind `shapes`. Anywhere in it, the pointer shows the lines of
// `describe(x, y)`, if there are any, and a click calls `choose(x, y)`.
export function pointerArea({ left, right, top, bottom }, describe, choose, ...shapes) {
  const position = (event) => {
    const box = event.target.ownerSVGElement.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  };
  const [width, height] = [Math.max(right - left, 0), Math.max(bottom - top, 0)];
  const handlers = {
    onpointermove: (event) => showTip(event, describe(...position(event))),
    onpointerleave: (event) => showTip(event, null),
    onclick: (event) => choose(...position(event)),
  };
  const ground = svg("rect", { x: left, y: top, width, height, class: "pe-pointer" });
  return svg("g", handlers, ground, shapes);
}

function showTip(event, lines) {
  const plot = event.target.closest(".pe-chart");
  if (!lines) return plot?.querySelector(".pe-tip")?.remove();
  const tip = plot.querySelector(".pe-tip") ?? plot.appendChild(html(".pe-tip"));
  const box = plot.getBoundingClientRect();
  const [x, y] = [event.clientX - box.left, event.clientY - box.top];
  plot.onpointerleave = () => tip.remove(); // The area may be drawn anew beneath the pointer.
  replace(
    tip,
    lines.map((line) => line && html("div", line)),
  );
  tip.style.left = `${Math.max(Math.min(x - tip.offsetWidth / 2, box.width - tip.offsetWidth), 0)}px`;
  tip.style.top = `${y > tip.offsetHeight + 10 ? y - tip.offsetHeight - 10 : y + 16}px`;
}
