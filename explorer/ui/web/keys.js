// The table's keys, which work wherever in the widget the focus is.

import { FIELDS, chooseFormat } from "./formats.js";
import { inEveryBlock } from "./outline.js";

const PAGE_ROWS = 10;

// `table` has focus(), fold(row, isFolded) and show(row), which returns the row's menus.
export function tableKeys(store, outline, cursor, table) {
  function moveTo(row, event) {
    if (!row) return;
    cursor.select(row, { shiftKey: event?.shiftKey });
    table.focus();
    table.show(row);
  }

  function actionFor(event) {
    const rows = outline.rows();
    const place = rows.indexOf(cursor.row);
    const row = rows[place];
    const move = (index) => moveTo(rows[Math.min(Math.max(index, 0), rows.length - 1)], event);
    // Without a row, the keys are for the selection, or else for the top row.
    const targets = () =>
      row ? cursor.targets(row) : [...(store.selected.size ? store.selected : store.matching)];
    const choose = (field) => {
      if (!targets().some((each) => store.layers[each][field])) return;
      table.focus();
      chooseFormat(store, table.show(row)[FIELDS.indexOf(field)], targets(), field);
    };
    const withCommand = {
      a: () => store.select(store.matching),
      z: !event.shiftKey && (() => store.edit("undo")),
    };
    const alone = {
      arrowdown: () => move(place + 1),
      arrowup: () => move(place - 1),
      pagedown: () => move(place + PAGE_ROWS),
      pageup: () => move(place - PAGE_ROWS),
      home: () => move(0),
      end: () => move(rows.length),
      arrowleft: row && (() => table.fold(row, true)),
      arrowright: row && (() => table.fold(row, false)),
      escape: () => store.select([]),
      "/": () => store.emit("find"),
      enter: () => choose("dtype"),
      d: () => choose("dtype"),
      w: () => choose("weights"),
      i: () => choose("inputs"),
      p: (row || store.selected.size) && (() => store.togglePins(targets())),
      b: () => store.select(inEveryBlock(store)),
    };
    return (event.ctrlKey || event.metaKey ? withCommand : alone)[event.key.toLowerCase()];
  }

  store.listen("key", (event) => {
    const act = !event.altKey && actionFor(event);
    if (!act) return;
    event.preventDefault();
    act();
  });
  store.listen("browse", () => {
    const rows = outline.rows();
    table.focus();
    moveTo(rows.find((row) => !row.is_group || outline.isFolded(row)));
  });
}
