// The filter's field, and a menu of the words that it knows. It keeps `store.matching` current.

import { button, html } from "./dom.js";
import { openMenu } from "./menu.js";
import { layersByWord, matchingLayers } from "./query.js";

const WORD_HINTS = {
  findings: "Layers with a finding",
  changed: "Layers that the latest Fix or Search changed",
  refined: "Layers that were fitted to the data",
  unmeasured: "Layers of which nothing could be compared",
};

export function layerFilter(store) {
  const input = html("input.pe-field.pe-grow", {
    type: "search",
    placeholder: "Filter layers",
    title: "Part of a path or a kind, a glob, a format, or a word from the menu beside it",
    "aria-label": "Filter layers",
    oninput: () => filterBy(input.value),
    onkeydown,
  });
  const offers = button("", offerWords, "Filter by format, finding or change", ".pe-select");
  offers.setAttribute("aria-label", "Filter by");
  // Layers that were selected under this text stay in sight, whatever becomes of them.
  const held = new Set();

  function refresh() {
    const places = new Set([...matchingLayers(store, input.value), ...held]);
    const { matching } = store;
    if (places.size === matching.size && [...places].every((place) => matching.has(place))) return;
    store.matching = new Set(store.everyLayer.filter((place) => places.has(place)));
    store.emit("matching");
  }

  function filterBy(text) {
    input.value = text;
    held.clear();
    refresh();
    // A control must not change layers that are out of sight.
    store.select([...store.selected].filter((place) => store.matching.has(place)));
    store.emit("filtered");
  }

  function onkeydown(event) {
    const isPlain = !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey);
    if (!isPlain || event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    store.emit("browse");
  }

  function offerWords() {
    openMenu(offers, (close) => {
      const item = (word, text, count) => {
        const onclick = () => {
          close();
          filterBy(word);
        };
        const attributes = { role: "menuitem", "aria-label": text, title: WORD_HINTS[word] };
        return html(
          "button.pe-menu-item",
          { ...attributes, onclick },
          html("span.pe-grow", text),
          html("span.pe-quiet", String(count)),
        );
      };
      return [
        item("", "all layers", store.layers.length),
        [...layersByWord(store)].map(([word, places]) => item(word, word, places.size)),
      ];
    });
  }

  store.listen("find", () => {
    input.focus();
    input.select();
  });
  store.listen("filter", filterBy);
  store.listen("selected", () => {
    for (const place of store.selected) held.add(place);
    refresh();
  });
  store.listen("reveal", (place) => {
    if (!matchingLayers(store, input.value).includes(place)) filterBy("");
  });
  store.watch("plan verdict figures changed pinned", refresh);
  return html(".pe-filter", input, offers);
}
