// The plans that were kept under a name, beside the one in force, and that one as code.

import { button, html, replace, replaceIfChanged } from "./dom.js";
import { measuredOn, refinedMark } from "./refined.js";
import { submitting, taskStatus } from "./status.js";

const COMPARED = {
  drift: "Drift",
  agreement: "Agrees",
  accuracy: "Accuracy",
  cosine: "Cosine",
  metric: "Metric",
  parameters: "Size",
};

function planAction(text, label, onclick, className = "") {
  return html(`button.pe-link${className}`, { "aria-label": label, title: label, onclick }, text);
}

// Puts a field in place of a name. Enter renames the plan, and Escape or leaving it does not.
function startRenaming(store, cell, name) {
  const field = html("input.pe-field", {
    "aria-label": `New name of ${name}`,
    value: name,
    onblur: () => store.emit("kept"),
    onkeydown(event) {
      const new_name = field.value.trim();
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      if (event.key === "Enter" && new_name) store.send("rename_kept", { name, new_name });
      replace(cell, name);
    },
  });
  replace(cell, field);
  field.focus();
  field.select();
}

function comparison(store) {
  const { cards } = store.get("verdict");
  const keys = Object.keys(COMPARED).filter((key) => cards.some((card) => card.key === key));
  const figures = (of) => keys.map((key) => html("td", of.find((card) => card.key === key)?.value));
  const basis = ({ refined, samples, target }) => [
    refined && html("td.pe-basis", refinedMark(), ` refined, ${measuredOn(store, samples)}`),
    target && html("td.pe-basis", `for ${target}`),
  ];
  const plans = Object.entries(store.get("kept")).sort(([, a], [, b]) => a.place - b.place);
  const kept = plans.map(([name, plan]) => {
    const heading = html("th", name);
    const restore = planAction(
      "Restore",
      `Restore ${name}`,
      () => store.edit("restore", { name }),
      ".pe-action",
    );
    return html(
      "tr",
      { title: `${name}: ${plan.plan}`, "aria-current": String(plan.current) },
      heading,
      figures(plan.cards),
      basis(plan),
      html(
        "td.pe-manage",
        plan.current ? "in force" : restore,
        planAction("✎", `Rename ${name}`, () => startRenaming(store, heading, name)),
        planAction("✕", `Delete ${name}`, () => store.send("delete_kept", { name })),
      ),
    );
  });
  const isKept = Object.values(store.get("kept")).some((plan) => plan.current);
  const current =
    !isKept &&
    html(
      "tr.pe-measured",
      { "aria-current": "true" },
      html("th.pe-quiet", "unnamed"),
      figures(cards),
      basis(store.get("verdict")),
      html("td.pe-manage", "in force"),
    );
  return [
    html(
      "tr.pe-quiet",
      keys.map((key) => html("td", COMPARED[key])),
    ),
    kept,
    current,
  ];
}

export function keptPlans(store) {
  const name = html("input.pe-field.pe-grow", {
    "aria-label": "Name of the plan",
    placeholder: "Name this plan",
    required: "",
  });
  const [table, code] = [html("table.pe-kept"), html("pre.pe-code.pe-measured")];
  const keep = button("Keep", () => {
    name.value = name.value.trim();
    if (name.reportValidity()) store.send("keep", { name: name.value });
  });
  // The name stays until the plan has it, since the user may yet say no.
  store.listen("kept", () => store.get("kept")[name.value]?.current && (name.value = ""));
  const copy = button("Copy as code", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      copy.textContent = "Copied";
    } catch {
      // A page that is not served securely has no clipboard.
      getSelection().selectAllChildren(code);
      copy.textContent = "Press Ctrl+C";
    }
    setTimeout(() => (copy.textContent = "Copy as code"), 2000);
  });
  store.watch("kept verdict code figures rerun", () => {
    const { text, error } = store.isCurrent("code") ? store.get("code") : {};
    const isRenaming = table.querySelector("input:focus");
    if (!isRenaming) replaceIfChanged(table, comparison(store).flat().filter(Boolean));
    code.textContent = text ?? error ?? "…";
    copy.disabled = !text || store.isStale();
  });
  return [
    submitting(store, html(".pe-row", name, keep, copy), keep),
    taskStatus(store, ["keep"]),
    table,
    code,
  ];
}
