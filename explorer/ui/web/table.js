// The table of layers. Of a long one, only the rows in sight are in the document.

import { createCursor } from "./cursor.js";
import { html, placeholder, replace } from "./dom.js";
import { chooseFormat } from "./formats.js";
import { createHeading } from "./heading.js";
import { tableKeys } from "./keys.js";
import { counted } from "./numbers.js";
import { createOutline } from "./outline.js";
import { createRow } from "./row.js";
import { createSizing } from "./sizing.js";
import { createTrail } from "./trail.js";

const FEW_ROWS = 100; // Up to this many are all drawn, so that the browser's own search finds them.
const TRAIL_HEIGHT = 24;

function topRow(store) {
  const everything = { path: "all layers", members: store.everyLayer, is_group: true };
  const top = createRow(store, everything, {
    select: () => store.select([]),
    pin: () => store.togglePins([...store.matching]),
    choose: (field, chip) => chooseFormat(store, chip, [...store.matching], field),
  });
  top.line.classList.add("pe-all");
  top.chips.forEach((chip) => (chip.tabIndex = 0));
  return top;
}

export function layerTable(store) {
  const outline = createOutline(store);
  const [cursor, sizeFor] = [createCursor(store, outline), createSizing(store)];
  const views = new Map();
  let [rows, sizing] = [[], {}];
  let width = 0; // The latest that it had while it was shown.

  const [top, body] = [topRow(store), html(".pe-rows")];
  const heading = createHeading(store, outline, () => {
    grid.scrollTop = 0;
    draw();
  });
  const trail = createTrail((row) => {
    cursor.select(row);
    scrollTo(row);
  });
  const head = html(".pe-head", heading.line, top.line, trail.line);
  const empty = placeholder("No layer matches the filter.");
  const grid = html(
    ".pe-table",
    { role: "treegrid", "aria-label": "Layers", "aria-multiselectable": "true", tabindex: 0 },
    head,
    body,
    empty,
  );
  const focus = () => grid.focus({ preventScroll: true });

  function fold(row, isFolded = !outline.isFolded(row)) {
    if (row.is_group) outline.fold(row, isFolded);
    draw();
  }

  function viewOf(row) {
    if (!views.has(row)) {
      const view = createRow(store, row, {
        select: (event) => cursor.select(row, event),
        fold: () => fold(row),
        pin: () => store.togglePins(cursor.targets(row)),
        choose: (field, chip) => chooseFormat(store, chip, cursor.targets(row), field),
      });
      // Rows come and go as the table scrolls, so they hold no focus.
      view.line.addEventListener("click", focus, true);
      view.line.addEventListener("dblclick", ({ target }) => target.closest("button") || fold(row));
      views.set(row, view);
    }
    return views.get(row);
  }

  function scrollTo(row) {
    draw();
    const y = rows.indexOf(row) * sizing.rowHeight;
    const room = grid.clientHeight - head.offsetHeight - sizing.rowHeight;
    if (y >= 0) grid.scrollTop = Math.min(Math.max(grid.scrollTop, y - room), y - TRAIL_HEIGHT);
    draw();
  }

  // Brings a row, or else the top row, into sight in the table and on the page.
  function show(row) {
    if (row) scrollTo(row);
    const { line, chips } = row ? viewOf(row) : top;
    line.scrollIntoView({ block: "nearest" });
    return chips;
  }

  function drawRows(shared, scrolled, height) {
    const { rowHeight } = sizing;
    const spare = rows.length > FEW_ROWS ? 10 : FEW_ROWS;
    const first = Math.max(Math.floor(scrolled / rowHeight) - spare, 0);
    const inSight = rows.slice(first, first + Math.ceil(height / rowHeight) + 2 * spare);
    const lines = inSight.map((row, offset) => {
      const { line, update } = viewOf(row);
      const [text, depth] = outline.order ? [row.path, 0] : [row.label, row.depth];
      update({
        ...shared,
        members: outline.members(row),
        text,
        depth,
        isFolded: outline.isFolded(row),
        isCursor: row === cursor.row,
      });
      line.style.top = `${(first + offset) * rowHeight}px`;
      return line;
    });
    const present = body.children;
    if (lines.length !== present.length || lines.some((line, slot) => line !== present[slot]))
      replace(body, lines);
    body.style.height = `${rows.length * rowHeight}px`;

    const firstClear = rows[Math.floor((scrolled + TRAIL_HEIGHT + rowHeight / 2) / rowHeight)];
    trail.update(scrolled > 0 && firstClear ? outline.containersOf(firstClear) : []);
  }

  function draw() {
    const { scrollTop, clientWidth, clientHeight } = grid;
    rows = outline.rows();
    width = clientWidth || width;
    sizing = sizeFor(width, outline.order?.column);
    grid.style.cssText = sizing.style;
    grid.classList.toggle("pe-two-lines", sizing.hasTwoLines);
    grid.classList.toggle("pe-sorted", Boolean(outline.order));
    const shared = { columns: sizing.columns, pinned: new Set(store.get("pinned")) };
    const { size } = store.matching;
    heading.update(sizing.columns);
    top.update({
      ...shared,
      members: [...store.matching],
      depth: 0,
      text:
        size < store.layers.length
          ? `${size} of ${store.layers.length}`
          : `All ${counted(size, "layer")}`,
    });
    empty.hidden = rows.length > 0;
    drawRows(shared, scrollTop, clientHeight);
  }

  const redraw = store.watch("plan figures own sensitivity probed pinned selected matching", draw);
  grid.addEventListener("scroll", redraw);
  store.onResize(grid, redraw);
  store.listen("filtered", () => (grid.scrollTop = 0));
  store.listen("reveal", (place) => scrollTo(cursor.rest(outline.unfoldTo(place))));
  tableKeys(store, outline, cursor, { focus, fold, show });
  return grid;
}
