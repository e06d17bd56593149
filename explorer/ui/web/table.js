// The table of layers. Of a long one, only the rows in sight are in the document.

import { columnTitle, fittingColumns } from "./columns.js";
import { html, placeholder, replace, replaceIfChanged } from "./dom.js";
import { FIELDS, chooseFormat } from "./formats.js";
import { counted, largest } from "./numbers.js";
import { createOutline, inEveryBlock } from "./outline.js";
import { INDENT, createRow } from "./row.js";

const ROW_HEIGHT = 24;
const FEW_ROWS = 100; // Up to this many are all drawn, so that the browser's own search finds them.
const NAME_AND_FORMATS = 370; // Their least width.
const LETTER = 6.5; // About the width of one.
const FIELD_HINTS = {
  dtype: "The type in which the layer's tensors and parameters are held (D)",
  weights: "A narrower format for the weights of its products (W)",
  inputs: "A narrower format for the activations that enter its products (I)",
};

export function layerTable(store) {
  const outline = createOutline(store);
  const views = new Map();
  // Beyond their least width. A sorted table shows whole paths.
  const extraRoom = (widths, most) => Math.min(Math.max((largest(widths) || 0) - 100, 0), most);
  const roomForPaths = extraRoom(
    store.layers.map(({ path }) => LETTER * path.length),
    180,
  );
  const roomForLabels = extraRoom(
    store.rows.map((row) => LETTER * row.label.length + INDENT * row.depth),
    70,
  );
  let rows = [];
  let width = 0; // The latest that it had while it was shown.
  let cursor = null; // The row that the keys act on.
  let anchor = null; // Where a range of selected rows starts.

  const everything = { path: "all layers", members: store.everyLayer, is_group: true };
  const top = createRow(store, everything, {
    select: () => store.select([]),
    pin: () => store.togglePins([...store.matching]),
    choose: (field, chip) => chooseFormat(store, chip, [...store.matching], field),
  });
  top.line.classList.add("pe-all");
  top.chips.forEach((chip) => (chip.tabIndex = 0));
  const titles = html(".pe-figures");
  const fields = FIELDS.map((field) =>
    html(".pe-field-title", { role: "columnheader", title: FIELD_HINTS[field] }, field),
  );
  const head = html(
    ".pe-head",
    html(
      ".pe-line",
      { role: "row" },
      html(".pe-name", { role: "columnheader" }, "Layer"),
      fields,
      titles,
    ),
    top.line,
  );
  const body = html(".pe-rows");
  const empty = placeholder("No layer matches the filter.");
  const grid = html(
    ".pe-table",
    {
      role: "treegrid",
      "aria-label": "Layers",
      "aria-multiselectable": "true",
      tabindex: 0,
      onkeydown,
    },
    head,
    body,
    empty,
  );

  // A control in a selected row is for the whole selection.
  function targets(row) {
    const members = outline.members(row);
    return members.every((place) => store.selected.has(place)) ? [...store.selected] : members;
  }

  function selectRow(row, { shiftKey, ctrlKey, metaKey }) {
    const members = outline.members(row);
    cursor = row;
    if (shiftKey && rows.includes(anchor)) {
      const [from, to] = [rows.indexOf(anchor), rows.indexOf(row)].sort((a, b) => a - b);
      // An open container would bring along layers beyond the range.
      const closed = rows
        .slice(from, to + 1)
        .filter((each) => !each.is_group || outline.isFolded(each));
      return store.select(closed.flatMap(outline.members));
    }
    anchor = row;
    if (!ctrlKey && !metaKey) return store.select(members);
    const others = [...store.selected].filter((place) => !members.includes(place));
    store.select(
      members.every((place) => store.selected.has(place)) ? others : [...others, ...members],
    );
  }

  function fold(row, isFolded) {
    if (row.is_group) outline.fold(row, isFolded);
    draw();
  }

  function viewOf(row) {
    if (!views.has(row)) {
      const view = createRow(store, row, {
        select: (event) => selectRow(row, event),
        fold: () => fold(row, !outline.isFolded(row)),
        pin: () => store.togglePins(targets(row)),
        choose(field, chip) {
          grid.focus({ preventScroll: true });
          chooseFormat(store, chip, targets(row), field);
        },
      });
      view.line.addEventListener(
        "dblclick",
        (event) => event.target.closest("button") || fold(row, !outline.isFolded(row)),
      );
      views.set(row, view);
    }
    return views.get(row);
  }

  function scrollTo(row) {
    draw();
    const y = rows.indexOf(row) * ROW_HEIGHT;
    const room = grid.clientHeight - head.offsetHeight - ROW_HEIGHT;
    if (y >= 0) grid.scrollTop = Math.min(Math.max(grid.scrollTop, y - room), y);
    draw();
  }

  function onkeydown(event) {
    if (event.target.closest(".pe-head") || !rows.length || event.altKey) return;
    const place = rows.indexOf(cursor);
    const moveTo = (index) => {
      selectRow(rows[Math.min(Math.max(index, 0), rows.length - 1)], { shiftKey: event.shiftKey });
      scrollTo(cursor);
    };
    const choose = (slot) => {
      scrollTo(cursor);
      if (targets(cursor).some((each) => store.layers[each][FIELDS[slot]]))
        viewOf(cursor).chips[slot].click();
    };
    const withCommand = { a: () => store.select(store.matching), z: () => store.edit("undo") };
    const alone = {
      ArrowDown: () => moveTo(place + 1),
      ArrowUp: () => moveTo(place - 1),
      PageDown: () => moveTo(place + 10),
      PageUp: () => moveTo(place - 10),
      Home: () => moveTo(0),
      End: () => moveTo(rows.length),
      Escape: () => store.select([]),
      "/": () => store.emit("find"),
      ...(place >= 0 && {
        ArrowLeft: () => fold(cursor, true),
        ArrowRight: () => fold(cursor, false),
        Enter: () => choose(0),
        d: () => choose(0),
        w: () => choose(1),
        i: () => choose(2),
        p: () => store.togglePins(targets(cursor)),
        b: () => store.select(inEveryBlock(store)),
      }),
    };
    const act = (event.ctrlKey || event.metaKey ? withCommand : alone)[event.key];
    if (!act) return;
    event.preventDefault();
    event.stopPropagation();
    act();
  }

  function drawTitles(columns) {
    const title = (column) => {
      const order =
        outline.order?.column === column && (outline.order.ascending ? "ascending" : "descending");
      const onclick = () => {
        outline.sortBy(column);
        grid.scrollTop = 0;
        draw();
        (titles.querySelector("[aria-sort]") ?? grid).focus({ preventScroll: true });
      };
      const attributes = {
        role: "columnheader",
        title: column.hint,
        "aria-sort": order,
        style: `width: ${column.width}px`,
        onclick,
      };
      return html("button.pe-title", attributes, columnTitle(store, column));
    };
    replaceIfChanged(titles, columns.map(title));
  }

  function draw() {
    rows = outline.rows();
    width = grid.clientWidth || width;
    const columns = fittingColumns(
      store,
      width - NAME_AND_FORMATS - (outline.order ? roomForPaths : 0),
      outline.order ? 0 : roomForLabels,
      outline.order?.column,
    );
    grid.classList.toggle("pe-sorted", Boolean(outline.order));
    const shared = { columns, pinned: new Set(store.get("pinned")) };
    const { size } = store.matching;
    drawTitles(columns);
    top.update({
      ...shared,
      members: [...store.matching],
      depth: 0,
      text: size < store.layers.length ? `${size} matching` : `All ${counted(size, "layer")}`,
    });
    empty.hidden = rows.length > 0;
    body.style.height = `${rows.length * ROW_HEIGHT}px`;

    const spare = rows.length > FEW_ROWS ? 10 : FEW_ROWS;
    const first = Math.max(Math.floor(grid.scrollTop / ROW_HEIGHT) - spare, 0);
    const inSight = rows.slice(
      first,
      first + Math.ceil(grid.clientHeight / ROW_HEIGHT) + 2 * spare,
    );
    const lines = inSight.map((row, offset) => {
      const { line, update } = viewOf(row);
      const [text, depth] = outline.order ? [row.path, 0] : [row.label, row.depth];
      update({
        ...shared,
        members: outline.members(row),
        text,
        depth,
        isFolded: outline.isFolded(row),
        isCursor: row === cursor,
      });
      line.style.top = `${(first + offset) * ROW_HEIGHT}px`;
      return line;
    });
    if (
      lines.length !== body.children.length ||
      lines.some((line, slot) => line !== body.children[slot])
    )
      replace(body, lines);
  }

  const redraw = store.watch("plan figures own sensitivity probed pinned selected matching", draw);
  grid.addEventListener("scroll", redraw);
  store.onResize(grid, redraw);
  store.listen("reveal", (place) => scrollTo((cursor = anchor = outline.unfoldTo(place))));
  return grid;
}
