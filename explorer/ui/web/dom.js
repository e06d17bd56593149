// Text from a model only ever becomes a text node, never HTML.

function fill(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) made.setAttribute(name, value);
  }
  return replace(made, children);
}

// `html("td.pe-name", {title}, ...children)`. The attributes may be left out.
export function html(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const made = document.createElement(tag || "div");
  made.classList.add(...classes);
  return fill(made, attributes, rest);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Children may be nested lists. Falsy ones are left out.
export function replace(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return parent;
}

// Like `replace`, but it spares the browser the layout of children that are as they were.
export function replaceIfChanged(parent, children) {
  const present = parent.childNodes;
  if (children.length !== present.length) return replace(parent, children);
  children.forEach((child, slot) => {
    const isSame = child.isEqualNode?.(present[slot]) ?? child === present[slot].data;
    if (!isSame) present[slot].replaceWith(child);
  });
}

export function button(text, onclick, title, className = "") {
  return html(`button.pe-button${className}`, { type: "button", onclick, title }, text);
}

export function dropdown(label, options) {
  const items = Object.entries(options).map(([value, text]) => html("option", { value }, text));
  return html("select.pe-field", { "aria-label": label }, items);
}

export function placeholder(...children) {
  return html(".pe-placeholder", children);
}
