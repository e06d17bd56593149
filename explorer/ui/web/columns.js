// The table's figures. `combine` gives a container's from those of its layers.

import { shortName } from "./formats.js";
import {
  formatBytes,
  formatDrift,
  formatHeadroom,
  formatShape,
  formatSize,
  largest,
  smallest,
  together,
  total,
} from "./numbers.js";

// Where there is no room for all, those with the lowest `need` go first.
const COLUMNS = [
  {
    name: "shape",
    title: "Shape",
    width: 96,
    need: 2,
    combine: largest,
    hint: "Of the layer's output. It sorts by the number of values",
    text: (_, layer) => (layer ? formatShape(layer.shape) : ""),
    tone: () => "quiet",
  },
  {
    name: "bytes",
    title: "Bytes",
    width: 58,
    need: 7,
    combine: total,
    hint: "Of the layer's parameters",
    text: (value) => (value ? formatBytes(value) : ""),
  },
  {
    name: "inherited",
    title: "Inherited",
    width: 62,
    need: 1,
    combine: largest,
    text: formatDrift,
    hint: "The relative error of what the layer reads",
  },
  {
    name: "own",
    title: "Own",
    width: 50,
    need: 4,
    combine: largest,
    text: formatDrift,
    hint: "The relative error that the layer adds itself, when it is fed the reference's values",
  },
  {
    name: "drift",
    title: "Drift",
    width: 54,
    need: 9,
    combine: largest,
    text: formatDrift,
    hint: "The relative error of the layer's output, with what it inherits. A container shows its worst layer's",
  },
  {
    name: "absmax",
    title: "Largest",
    width: 54,
    need: 5,
    combine: largest,
    text: formatSize,
    hint: "The largest magnitude that any of the layer's operators gives, before rounding",
  },
  {
    name: "headroom",
    title: "Headroom",
    width: 68,
    need: 6,
    combine: smallest,
    ascending: true,
    hint: "How many times larger the layer's values could be, in this run and in the reference. Below 1, they do not fit",
    text: formatHeadroom,
    tone: (value) => (value < 1 ? "bad" : value >= 1e6 ? "quiet" : ""),
  },
  {
    name: "clipped",
    title: "Clipped",
    width: 54,
    need: 3,
    combine: total,
    hint: "How many values its formats for weights and inputs clipped",
    text: (value) => (value ? formatSize(value) : ""),
    isWanted: (store) => store.get("figures").clipped.some(Boolean),
  },
  {
    name: "sensitivity",
    width: 64,
    need: 8,
    combine: together,
    text: formatDrift,
    hint: "Sensitivity: the output's drift if only this had that format. Choose the format in the heat map",
    tone: (value) => (value === Infinity ? "bad" : value ? "" : "quiet"),
    isWanted: (store) => Boolean(store.probed),
  },
];

const ESSENTIAL = 7; // From this need on, a column may cut the layers' names short.

// Of the `room`, the other columns leave `forNames`.
export function fittingColumns(store, room, forNames, sorted) {
  const wanted = COLUMNS.filter((column) => column.isWanted?.(store) ?? true);
  const need = (column) => (column === sorted ? Infinity : column.need);
  const fitting = [...wanted]
    .sort((a, b) => need(b) - need(a))
    .filter((column) => (room -= column.width) >= (need(column) >= ESSENTIAL ? 0 : forNames));
  return wanted.filter((column) => column === sorted || fitting.includes(column));
}

export function columnTitle(store, column) {
  return column.title ?? `If ${shortName(store.probed)}`;
}
