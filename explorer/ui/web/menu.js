// A menu beneath a control. As a popover, it is not cut off by the cell's output area.

import { html } from "./dom.js";

function placeMenu(menu, box) {
  const fitsBelow = box.bottom + menu.offsetHeight < window.innerHeight;
  const left = Math.min(box.left, window.innerWidth - menu.offsetWidth - 8);
  menu.style.top = `${fitsBelow ? box.bottom + 2 : Math.max(box.top - menu.offsetHeight - 2, 0)}px`;
  menu.style.left = `${Math.max(left, 0)}px`;
}

export function numberField(label, value, min, max) {
  return html("input.pe-field", {
    type: "number",
    "aria-label": label,
    title: label,
    value,
    min,
    max,
    required: "",
  });
}

export function onEnter(field, act) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    act();
  });
}

// Returns the control that an arrow key leads to: along a line, or the nearest of the next line.
function neighbourIn(menu, from, key) {
  const controls = [...menu.querySelectorAll("button:enabled, input")];
  const lineOf = (control) => control.closest(".pe-menu-row") ?? control;
  const step = ["ArrowDown", "ArrowRight"].includes(key) ? 1 : -1;
  const after = (all, one) => all.at((all.indexOf(one) + step) % all.length);
  const within = (line) => controls.filter((control) => lineOf(control) === line);
  if (key === "ArrowLeft" || key === "ArrowRight") return after(within(lineOf(from)), from);
  const left = (control) => control.getBoundingClientRect().left;
  // A number's field keeps the arrows for itself, so it is no stop on the way.
  const distance = (control) =>
    control.type === "number" ? Infinity : Math.abs(left(control) - left(from));
  const next = after([...new Set(controls.map(lineOf))], lineOf(from));
  return within(next).sort((a, b) => distance(a) - distance(b))[0];
}

// `build` is given a function that closes the menu, and returns its content.
export function openMenu(anchor, build) {
  const root = anchor.closest(".pe-explorer");
  const opener = document.activeElement;
  const close = () => {
    menu.hidePopover();
    opener?.focus({ preventScroll: true });
  };
  const menu = html(".pe-menu", { popover: "auto", role: "menu", tabindex: -1 }, build(close));
  menu.addEventListener("keydown", (event) => {
    if (event.key === "Escape") close();
    if (!event.key.startsWith("Arrow") || event.target.type === "number") return;
    neighbourIn(menu, event.target, event.key)?.focus();
    event.preventDefault();
  });
  root.append(menu);
  menu.showPopover();

  const box = anchor.getBoundingClientRect();
  placeMenu(menu, box);
  const first = menu.querySelector("[aria-checked=true]") ?? menu.querySelector("button, input");
  (first ?? menu).focus({ preventScroll: true });

  // The menu would stay behind. A scroll that leaves the control in place, or came before, is none.
  const closeIfMoved = () => {
    const { top, left } = anchor.getBoundingClientRect();
    if (Math.hypot(top - box.top, left - box.left) > 2 && menu.matches(":popover-open")) close();
  };
  const whileOpen = new AbortController();
  for (const name of ["scroll", "resize"])
    window.addEventListener(name, closeIfMoved, { capture: true, signal: whileOpen.signal });
  menu.addEventListener("toggle", (event) => {
    if (event.newState !== "closed") return;
    whileOpen.abort();
    menu.remove();
  });
}
