// Marks the formats of a menu that the target cannot hold, or has no quick kernel for.

import { html, replace } from "./dom.js";
import { counted } from "./numbers.js";

// Its `mark` ties a control to a format, and its `note` is the line that gives the reasons.
export function menuLimits(store, layers, field) {
  const { name, title } = store.target();
  if (!name) return { mark() {}, note: null };
  const note = html(".pe-menu-note", { role: "status" });
  const [formats, known] = [new Map(), new Map()]; // By control, and by format.
  let [pointed, isDue] = [null, false];

  function describe({ refused, reason, slow }) {
    if (refused === layers.length) return reason;
    const where = slow < layers.length ? ` in ${counted(slow, "layer")}` : "";
    const other = field === "weights" ? "inputs" : "weights";
    return [
      refused && `Leaves out ${counted(refused, "layer")}: ${reason}`,
      slow && `Slow${where}: ${title} has no integer kernel for this, with the present ${other}.`,
    ]
      .filter(Boolean)
      .join(" ");
  }

  function legend() {
    const limits = [...formats.values()].map((format) => known.get(format)).filter(Boolean);
    const entry = (kind, text, applies) =>
      limits.some(applies) && html("", html(`span.pe-key-${kind}`, kind !== "slow" && "abc"), text);
    const entries = [
      entry("refused", `not for ${title}`, ({ refused }) => refused === layers.length),
      entry("partial", "only for some layers", ({ refused }) => refused && refused < layers.length),
      entry("slow", "slow: no integer kernel", ({ slow }) => slow),
    ];
    if (entries.some(Boolean)) return html(".pe-row.pe-wrap", entries);
    return limits.length > 0 && `${title} can hold all of these.`;
  }

  function draw() {
    for (const [control, format] of formats) {
      const { refused, slow } = known.get(format) ?? {};
      control.ariaDisabled = String(refused === layers.length); // It keeps its place for the keys.
      control.classList.toggle("pe-partial", refused > 0 && refused < layers.length);
      control.classList.toggle("pe-slow", slow > 0);
      control.ariaDescription = describe(known.get(format) ?? {});
    }
    replace(note, pointed?.ariaDescription || legend());
  }

  async function ask() {
    isDue = false;
    draw();
    const asked = [...new Set(formats.values())].filter((format) => !known.has(format));
    if (!asked.length) return;
    const { limits } = await store.send("limits", { layers, field, formats: asked });
    limits?.forEach((limit, slot) => known.set(asked[slot], limit));
    draw();
  }

  function mark(control, format) {
    const point = (at) => () => {
      pointed = at;
      draw();
    };
    if (!formats.has(control)) {
      for (const event of ["pointerenter", "focus"])
        control.addEventListener(event, point(control));
      control.addEventListener("pointerleave", point(null));
    }
    formats.set(control, format);
    if (!isDue) queueMicrotask(ask); // Once for all of a menu's controls.
    isDue = true;
  }

  return { mark, note };
}
