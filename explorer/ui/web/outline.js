// Which rows the table has, in which order: the tree with its folds, or the layers sorted.

const OPEN_ROWS = 24; // If no more than these result, the first of the repeated blocks is open.

function isFiltered(store) {
  return store.matching.size < store.layers.length;
}

export function createOutline(store) {
  const leaves = store.rows.filter((row) => !row.is_group);
  const folded = new Set(store.rows.filter((row) => row.repeated));
  const foldedInFilter = new Set(); // A new filter shows all that it matches.
  const folds = () => (isFiltered(store) ? foldedInFilter : folded);
  store.listen("filtered", () => foldedInFilter.clear());

  function tree() {
    let foldedAt = Infinity;
    return store.rows.filter((row) => {
      if (row.depth > foldedAt) return false;
      foldedAt = outline.isFolded(row) ? row.depth : Infinity;
      return outline.members(row).length > 0;
    });
  }

  function sorted() {
    const { column, ascending } = outline.order;
    const figure = store.column(column.name, { mayBeEarlier: true });
    const key = (row) => figure(row.members[0]) * (ascending ? 1 : -1);
    const shown = leaves.filter((row) => store.matching.has(row.members[0]));
    const known = shown.filter((row) => !Number.isNaN(key(row)));
    return [
      ...known.sort((a, b) => key(a) - key(b) || 0),
      ...shown.filter((row) => Number.isNaN(key(row))),
    ];
  }

  const outline = {
    order: null,
    rows: () => (outline.order ? sorted() : tree()),
    members: (row) => row.members.filter((place) => store.matching.has(place)),
    isFolded: (row) => folds().has(row),
    fold: (row, isFolded) => folds()[isFolded ? "add" : "delete"](row),

    // Returns the rows of the containers that a row lies in, outermost first.
    containersOf(row) {
      const holds = (group) => group.depth < row.depth && group.members.includes(row.members[0]);
      return outline.order ? [] : store.rows.filter(holds);
    },

    // A column sorts with the worst first, then the other way, and then gives way to the tree.
    sortBy(column) {
      const usual = Boolean(column.ascending);
      if (outline.order?.column.name !== column.name) outline.order = { column, ascending: usual };
      else outline.order = outline.order.ascending === usual ? { column, ascending: !usual } : null;
    },

    // Opens the containers above a layer, and returns its row.
    unfoldTo(place) {
      for (const row of folds()) if (row.members.includes(place)) folds().delete(row);
      return leaves.find((row) => row.members[0] === place);
    },
  };

  const [first] = folded;
  if (folded.delete(first) && tree().length > OPEN_ROWS) folded.add(first);
  return outline;
}

// Returns what "In every block" starts from: the selection, or else what a filter matches.
export function repeatable(store) {
  return [...(store.selected.size || !isFiltered(store) ? store.selected : store.matching)];
}

// Returns the layers with the place of one of those in any repeated block, whatever the filter.
export function inEveryBlock(store) {
  const roles = new Set(repeatable(store).map((place) => store.layers[place].role));
  return store.everyLayer.filter((place) => roles.has(store.layers[place].role));
}
