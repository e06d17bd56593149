// Which rows the table has, in which order: the tree with its folds, or the layers sorted.

const OPEN_ROWS = 24; // If no more than these result, the first of the repeated blocks is open.

// Text with * or ? is a glob on the whole path; other text is looked for in the path and kind.
export function matcher(query) {
  const text = query.trim().toLowerCase();
  if (!/[*?]/.test(text))
    return (layer) => `${layer.path} ${layer.kind}`.toLowerCase().includes(text);
  const source = text
    .replace(/[.+^${}()|[\]\\]/g, "\\$&")
    .replace(/\*+/g, ".*")
    .replace(/\?/g, ".");
  const glob = new RegExp(`^${source}(\\..*)?$`);
  return (layer) => glob.test(layer.path.toLowerCase());
}

export function createOutline(store) {
  const leaves = store.rows.filter((row) => !row.is_group);
  const folded = new Set(store.rows.filter((row) => row.repeated));
  const isFiltered = () => store.matching.size < store.layers.length;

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
    isFolded: (row) => folded.has(row) && !isFiltered(),
    fold: (row, isFolded) => folded[isFolded ? "add" : "delete"](row),

    // A column sorts with the worst first, then the other way, and then gives way to the tree.
    sortBy(column) {
      const usual = Boolean(column.ascending);
      if (outline.order?.column !== column) outline.order = { column, ascending: usual };
      else outline.order = outline.order.ascending === usual ? { column, ascending: !usual } : null;
    },

    // Opens the containers above a layer, and returns its row.
    unfoldTo(place) {
      for (const row of folded) if (row.members.includes(place)) folded.delete(row);
      return leaves.find((row) => row.members[0] === place);
    },
  };

  const [first] = folded;
  if (folded.delete(first) && tree().length > OPEN_ROWS) folded.add(first);
  return outline;
}

// Returns the layers that have, in any repeated block, the place of one of the selected.
export function inEveryBlock(store) {
  const roles = new Set([...store.selected].map((place) => store.layers[place].role));
  return [...store.matching].filter((place) => roles.has(store.layers[place].role));
}
