// The table's figures. `combine` gives a container's from those of its layers.

import { shortName } from "./formats.js";
import {
  formatBytes,
  formatErrors,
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
    isError: true,
    hint: "The relative error of what the layer reads",
  },
  {
    name: "own",
    title: "Own",
    width: 50,
    need: 4,
    combine: largest,
    isError: true,
    hint: "The relative error that the layer adds itself, when it is fed the reference's values",
    isDue: (store) => !store.isCurrent("own") || !store.get("own").own,
  },
  {
    name: "drift",
    title: "Drift",
    width: 54,
    need: Infinity,
    combine: largest,
    isError: true,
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
    isUrgent: (store) => store.get("figures").headroom.some((value) => value < 1),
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
    isError: true,
    hint: "Sensitivity: the output's error if only this had that format. Choose the format in the heat map",
    isWanted: (store) => Boolean(store.probed),
  },
];

const ESSENTIAL = 7; // From this need on, a column may cut the longest names short.
const URGENT = 9;
const UNMEASURED_WIDTH = 72; // That the word takes.

export function wantedColumns(store) {
  return COLUMNS.filter((column) => column.isWanted?.(store) ?? true);
}

// Of the `room`, the other columns leave `forNames`. Drift and the sorted column need none.
export function fittingColumns(store, room, forNames, sorted) {
  const sensitivity = store.get("sensitivity")[store.probed];
  const values = { ...store.get("figures"), own: store.get("own").own, sensitivity };
  const fitted = (column) => {
    const isWordy = column.isError && values[column.name]?.includes("NaN");
    const need = column.isUrgent?.(store) ? URGENT : column.need;
    return {
      ...column,
      width: isWordy ? UNMEASURED_WIDTH : column.width,
      need: column.name === sorted?.name ? Infinity : need,
    };
  };
  const fits = ({ width, need }) => {
    if (room - width < forNames / (need >= ESSENTIAL ? 2 : 1) && need < Infinity) return false;
    room -= width;
    return true;
  };
  const wanted = wantedColumns(store).map(fitted);
  const fitting = [...wanted].sort((a, b) => b.need - a.need || 0).filter(fits);
  return wanted.filter((column) => fitting.includes(column));
}

// Returns a cell's value, text and tone. `layer` is null for a container.
export function figureOf(store, column, members, layer) {
  if (!members.length || column.isDue?.(store)) return { text: "", tone: "quiet" };
  const values = members.map(store.column(column.name));
  const combine = (each) => column.combine(each, store.measure);
  const value = combine(values);
  if (!column.isError)
    return { value, text: column.text(value, layer), tone: column.tone?.(value) ?? toneOf(value) };
  const isUnmeasured = value < Infinity ? values.some(Number.isNaN) : Number.isNaN(value);
  const text = formatErrors(values, combine);
  return { value, text, tone: isUnmeasured ? "unmeasured" : toneOf(value) };
}

function toneOf(value) {
  return value === Infinity ? "bad" : value ? "" : "quiet";
}

export function columnTitle(store, column) {
  return column.title ?? `If ${shortName(store.probed)}`;
}
