// Keeps the focus and the keys in the widget, since Jupyter takes letters as commands: D D deletes
// the cell. The root holds the focus whenever no control does.

const EDITING_KEYS = "acvxyz";
const IN_A_WIDGET = "data-pe-had-focus"; // On the page, since it must outlive the widget.

// Running a cell, and commands such as Save, stay the notebook's.
function isForNotebook({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  if (key === "Enter") return shiftKey || ctrlKey || metaKey || altKey;
  return (ctrlKey || metaKey) && key?.length === 1 && !EDITING_KEYS.includes(key.toLowerCase());
}

// Whether the focused control has its own use for the key.
function isForControl({ target, key, ctrlKey, metaKey }) {
  if (target.closest(".pe-menu, input, textarea")) return true;
  if (ctrlKey || metaKey) return false;
  return target.matches("select") || (target.matches("button, a") && key === "Enter");
}

function listenOnWindow(store, name, listener) {
  window.addEventListener(name, listener, true);
  store.onClose(() => window.removeEventListener(name, listener, true));
}

export function keepFocus(store, root) {
  let isOurs = false; // Until the user, or Jupyter, goes elsewhere.
  const page = document.documentElement;
  const take = () => root.focus({ preventScroll: true });
  const isNowhere = () => document.activeElement === document.body && document.hasFocus();
  root.tabIndex = -1;
  for (const name of ["pointerdown", "focusin"])
    listenOnWindow(store, name, ({ target }) => {
      isOurs = root.contains(target);
      page.toggleAttribute(IN_A_WIDGET, Boolean(target.closest?.(".pe-explorer")));
    });

  // The picker's Load puts a new widget in the place of the one that had the focus.
  let isNew = Boolean(store.get("picker").offers);
  store.onResize(root, () => {
    if (!root.clientWidth) return;
    if (isNew && page.hasAttribute(IN_A_WIDGET) && isNowhere()) take();
    isNew = false;
  });

  // This precedes JupyterLab's mousedown, which focuses the cell if nothing in it has the focus.
  root.addEventListener("pointerdown", () => root.contains(document.activeElement) || take(), true);

  const observer = new MutationObserver(() => {
    const focused = document.activeElement;
    const isLost = root.contains(focused)
      ? focused.closest("[hidden], [inert], :disabled")
      : isNowhere();
    if (isOurs && isLost) take();
  });
  const attributeFilter = ["hidden", "inert", "disabled"];
  observer.observe(root, { subtree: true, childList: true, attributeFilter });
  store.onClose(() => observer.disconnect());
}

// Emits "key" for each that is neither the notebook's nor a control's.
export function routeKeys(store, root) {
  // JupyterLab 3 and 4.0 see a key before the root does, but heed this attribute.
  listenOnWindow(store, "keydown", (event) =>
    root.toggleAttribute("data-lm-suppress-shortcuts", !isForNotebook(event)),
  );
  root.addEventListener("keydown", (event) => {
    if (isForNotebook(event)) return;
    event.stopPropagation();
    const isOff = root.querySelector(".pe-body").inert; // While it loads, or has no kernel.
    if (!isOff && !event.defaultPrevented && !isForControl(event)) store.emit("key", event);
  });
}
