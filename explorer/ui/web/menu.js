// A menu beneath a control. As a popover, it is not cut off by the cell's output area.

import { html } from "./dom.js";

function placeMenu(menu, box) {
  const fitsBelow = box.bottom + menu.offsetHeight < window.innerHeight;
  const left = Math.min(box.left, window.innerWidth - menu.offsetWidth - 8);
  menu.style.top = `${fitsBelow ? box.bottom + 2 : Math.max(box.top - menu.offsetHeight - 2, 0)}px`;
  menu.style.left = `${Math.max(left, 0)}px`;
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
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") close();
    if (!step || event.target.type === "number") return;
    const items = [...menu.querySelectorAll("button, input")];
    items.at((items.indexOf(event.target) + step) % items.length)?.focus();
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
