// How the table's width is shared among the names, the formats and the figures.

import { fittingColumns } from "./columns.js";
import { FIELDS, shortName } from "./formats.js";
import { largest, total } from "./numbers.js";
import { INDENT } from "./row.js";

const LETTER = 6.5; // About the width of one.
const NAME_WIDTH = 136; // The least.
const ROW_PADDING = 8;
const MENU_WIDTH = 76; // The least.
const CHIP_PADDING = 26; // With its marker.
const EMPTY_MENU_WIDTHS = { weights: 56, inputs: 46 }; // Where no layer has such a format.
const ONE_LINE_WIDTH = 440; // Below it, a name has a line of its own above its formats and figures.

// Returns a function of the table's width and of the column that it is sorted by.
export function createSizing(store) {
  // Beyond their least width. A sorted table shows whole paths.
  const extraRoom = (widths, most) => Math.min(Math.max((largest(widths) || 0) - 94, 0), most);
  const roomForPaths = extraRoom(
    store.layers.map(({ path }) => LETTER * path.length),
    180,
  );
  const roomForLabels = extraRoom(
    store.rows.map((row) => LETTER * row.label.length + INDENT * row.depth),
    76,
  );

  return (width, sorted) => {
    const hasTwoLines = width < ONE_LINE_WIDTH;
    const rowHeight = hasTwoLines ? 42 : 24;
    const menus = FIELDS.map((field) => {
      const names = [...new Set(store.formats(field))].filter(Boolean).map(shortName);
      if (!names.length) return EMPTY_MENU_WIDTHS[field];
      const letters = largest(names.map((each) => each.length));
      return Math.max(MENU_WIDTH, Math.ceil(CHIP_PADDING + 6.2 * letters));
    });
    const name = hasTwoLines ? 0 : NAME_WIDTH + (sorted ? roomForPaths : 0);
    const room = width - ROW_PADDING - total(menus) - name;
    return {
      hasTwoLines,
      rowHeight,
      columns: fittingColumns(store, room, hasTwoLines || sorted ? 0 : roomForLabels, sorted),
      style: `--pe-row: ${rowHeight}px; --pe-menus: ${menus.map((each) => `${each}px`).join(" ")};`,
    };
  };
}
