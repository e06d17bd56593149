// A menu beneath a control. As a popover, it is not cut off by the cell's output area.

import { html } from "./dom.js";

// `build` is given a function that closes the menu, and returns its content.
export function openMenu(anchor, build) {
  const root = anchor.closest(".pe-explorer");
  const opener = document.activeElement;
  const close = () => {
    menu.hidePopover();
    opener?.focus({ preventScroll: true });
  };
  const menu = html(".pe-menu", { popover: "auto", role: "menu" }, build(close));
  menu.addEventListener("toggle", (event) => event.newState === "closed" && menu.remove());
  menu.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") close();
    if (!step || event.target.type === "number") return;
    const items = [...menu.querySelectorAll("button, input")];
    items.at((items.indexOf(event.target) + step) % items.length).focus();
    event.preventDefault();
  });
  root.append(menu);
  menu.showPopover();

  const box = anchor.getBoundingClientRect();
  const fitsBelow = box.bottom + menu.offsetHeight < window.innerHeight;
  menu.style.top = `${fitsBelow ? box.bottom + 2 : Math.max(box.top - menu.offsetHeight - 2, 0)}px`;
  menu.style.left = `${Math.min(box.left, window.innerWidth - menu.offsetWidth - 8)}px`;
  const first = menu.querySelector("[aria-checked=true]") ?? menu.querySelector("button, input");
  first?.focus({ preventScroll: true });
}
