// The titles of the table's columns, which sort it.

import { columnTitle, wantedColumns } from "./columns.js";
import { html, replaceIfChanged } from "./dom.js";
import { FIELDS } from "./formats.js";
import { openMenu } from "./menu.js";

const FIELD_HINTS = {
  dtype: "The type in which the layer's tensors and parameters are held (D)",
  weights: "A narrower format for the weights of its products (W)",
  inputs: "A narrower format for the activations that enter its products (I)",
};

// `onSorted` is called once the outline has another order.
export function createHeading(store, outline, onSorted) {
  const titles = html(".pe-figures");
  const fields = FIELDS.map((field) =>
    html(".pe-field-title", { role: "columnheader", title: FIELD_HINTS[field] }, field),
  );
  const orders = html(
    "button.pe-select",
    { "aria-label": "Sort by", "aria-haspopup": "menu", title: "Sort by", onclick: offerOrders },
    "Layer",
  );
  const name = html(".pe-name", { role: "columnheader" }, orders);
  const line = html(".pe-line.pe-heading", { role: "row" }, name, fields, titles);

  // It offers the columns that have no room too, and the one that is chosen gets room.
  function offerOrders() {
    openMenu(orders, (close) => {
      const item = (column) => {
        const onclick = () => {
          close();
          outline.order = column && { column, ascending: Boolean(column.ascending) };
          onSorted();
        };
        const isChosen = outline.order?.column.name === column?.name;
        const attributes = { role: "menuitemradio", "aria-checked": String(isChosen), onclick };
        const text = column ? columnTitle(store, column) : "Place in the model";
        return html("button.pe-menu-item", { ...attributes, title: column?.hint }, text);
      };
      return [html(".pe-menu-heading", "Sort by"), [null, ...wantedColumns(store)].map(item)];
    });
  }

  function title(column) {
    const { column: sorted, ascending } = outline.order ?? {};
    const onclick = () => {
      outline.sortBy(column);
      onSorted();
      titles.querySelector("[aria-sort]")?.focus({ preventScroll: true });
    };
    const attributes = {
      role: "columnheader",
      title: column.hint,
      "aria-sort": sorted?.name === column.name && (ascending ? "ascending" : "descending"),
      style: `width: ${column.width}px`,
      onclick,
    };
    return html("button.pe-title", attributes, columnTitle(store, column));
  }

  return { line, update: (columns) => replaceIfChanged(titles, columns.map(title)) };
}
