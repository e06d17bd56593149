// Numbers as text, in the same way as appearance.py.

function special(value) {
  if (Number.isNaN(value)) return "–";
  return value === Infinity ? "∞" : value === 0 ? "0" : "";
}

const threeDigits = (value) => String(Number(value.toPrecision(3)));

export function formatDrift(value) {
  if (Number.isNaN(value)) return "unmeasured";
  return (
    special(value) || (value >= 0.1 && value < 99.5 ? value.toPrecision(2) : value.toExponential(1))
  );
}

export function formatSize(value) {
  if (special(value)) return special(value);
  if (value >= 1e5 || value < 0.01) return value.toExponential(1).replace("+", "");
  return value >= 100 ? Math.round(value).toLocaleString("en") : threeDigits(value);
}

export function formatBytes(count) {
  const units = ["B", "kB", "MB", "GB"];
  let unit = 0;
  for (; count >= 999.5 && unit < units.length - 1; unit += 1) count /= 1000;
  return `${threeDigits(count)} ${units[unit]}`;
}

export function formatHeadroom(value) {
  return value >= 1e6 ? "> 1e6" : `${value < 1 ? "▲ " : ""}${formatSize(value)}`;
}

export function formatShape(shape) {
  return shape.join("×") || "()";
}

export function counted(count, noun) {
  return `${count < 1000 ? count : count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// Passes over layers that were not measured, and gives NaN if none was.
function combined(values, combine) {
  const known = values.filter((value) => !Number.isNaN(value));
  return known.length ? known.reduce((a, b) => combine(a, b)) : NaN;
}

export function largest(values) {
  return combined(values, Math.max);
}

export function smallest(values) {
  return combined(values, Math.min);
}

export function total(values) {
  return combined(values, (a, b) => a + b);
}

// Of several layers' errors. If some are unmeasured, the others give only a lower bound.
export function formatErrors(values, combine, prefix = "") {
  const value = combine(values);
  if (!Number.isFinite(value)) return formatDrift(value);
  if (!values.some(Number.isNaN)) return prefix + formatDrift(value);
  return value ? `≥ ${formatDrift(value)}` : formatDrift(NaN);
}

// Of sensitivities, which are independent. Divergences add up as they are, and drifts as squares.
export function together(values, measure) {
  return measure === "kl" ? total(values) : combined(values, Math.hypot);
}
