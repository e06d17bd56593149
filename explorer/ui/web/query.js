// Which layers the filter's text matches.

import { FIELDS } from "./formats.js";

// Returns a test for a glob anywhere in a text. It seeks piece after piece, and never backtracks.
function globTest(glob) {
  const translate = (token) => {
    const [, not, members] = /^\[(!?)(.+)\]$/.exec(token) ?? [];
    if (members) return `[${not && "^"}${members}]`;
    return token === "?" ? "." : `\\${token}`;
  };
  const source = (piece) => piece.replace(/\[!?[\w-]+\]|[.?+^${}()|[\]\\]/g, translate);
  let pieces;
  try {
    pieces = glob.split("*").map((piece) => new RegExp(source(piece)));
  } catch {
    return () => false; // A range that runs backwards.
  }
  return (text) =>
    pieces.every((piece) => {
      const found = piece.exec(text);
      if (found) text = text.slice(found.index + found[0].length);
      return found;
    });
}

// Returns each word for a layer's present state, with the layers that it holds for.
export function layersByWord(store) {
  const words = new Map();
  const add = (word, places) => {
    if (!words.has(word)) words.set(word, new Set());
    for (const place of places) words.get(word).add(place);
  };
  for (const { kind, layers, harmless } of store.get("verdict").findings)
    for (const word of ["findings", harmless ? "harmless" : "harmful", kind]) add(word, layers);
  const drift = store.column("drift");
  add("changed", store.get("changed"));
  add("pinned", store.get("pinned"));
  add(
    "unmeasured",
    store.everyLayer.filter((place) => Number.isNaN(drift(place))),
  );
  store.get("figures").refined.forEach((methods, place) => {
    for (const word of methods.length ? ["refined", ...methods] : []) add(word, [place]);
  });
  for (const field of FIELDS)
    store.formats(field).forEach((format, place) => {
      if (format && store.layers[place][field]) add(format, [place]);
    });
  return new Map([...words].filter(([, places]) => places.size));
}

// "float8_e4m3fn" is also "float8", "fp8" and "e4m3fn". "bfloat16" is "bf16", but not "float16".
function spellings(word) {
  const short = word.replace(/^float/, "fp").replace(/^bfloat/, "bf");
  return [word, short, ...word.split("_"), ...short.split("_")];
}

// A glob is for whole names within a path, and a word must be whole. Where that leaves nothing, as
// it does while one is typed, a part will do.
function layersForTerm(store, words, term) {
  const inPaths = (test) =>
    store.everyLayer.filter((place) => test(`.${store.layers[place].path.toLowerCase()}.`));
  const byWord = (test) =>
    [...words].flatMap(([word, places]) => (spellings(word).some(test) ? [...places] : []));
  const isGlob = /[*?[]/.test(term);
  const whole = [
    ...inPaths((path) => path.slice(1, -1).includes(term)),
    ...store.everyLayer.filter((place) => store.layers[place].kind.toLowerCase().includes(term)),
    ...(isGlob ? inPaths(globTest(`.${term}.`)) : byWord((word) => word === term)),
  ];
  if (whole.length) return whole;
  return isGlob ? inPaths(globTest(term)) : byWord((word) => word.startsWith(term));
}

// Returns the layers that match every term of the text.
export function matchingLayers(store, text) {
  const terms = text.toLowerCase().match(/\S+/g);
  if (!terms) return store.everyLayer;
  const words = layersByWord(store);
  const matches = terms.map((term) => new Set(layersForTerm(store, words, term)));
  return store.everyLayer.filter((place) => matches.every((each) => each.has(place)));
}
