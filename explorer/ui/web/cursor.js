// The row that the keys act on, and how clicks and moves select layers.

export function createCursor(store, outline) {
  let anchor = null; // Where a range of selected rows starts.

  function selectRange(rows, row) {
    const [from, to] = [rows.indexOf(anchor), rows.indexOf(row)].sort((a, b) => a - b);
    // An open container would bring along layers beyond the range.
    const closed = rows
      .slice(from, to + 1)
      .filter((each) => !each.is_group || outline.isFolded(each));
    store.select(closed.flatMap(outline.members));
  }

  const isSelected = (members) => members.every((place) => store.selected.has(place));

  const cursor = {
    row: null,
    rest: (row) => (cursor.row = anchor = row),

    select(row, { shiftKey, ctrlKey, metaKey } = {}) {
      const [rows, members] = [outline.rows(), outline.members(row)];
      cursor.row = row;
      if (shiftKey && rows.includes(anchor)) return selectRange(rows, row);
      anchor = row;
      if (!ctrlKey && !metaKey) return store.select(members);
      const others = [...store.selected].filter((place) => !members.includes(place));
      store.select(isSelected(members) ? others : [...others, ...members]);
    },

    // A control in a selected row is for the whole selection.
    targets(row) {
      const members = outline.members(row);
      return isSelected(members) ? [...store.selected] : members;
    },
  };
  return cursor;
}
