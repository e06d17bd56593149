// The plans that were kept under a name, beside the one in force, and that one as code.

import { button, html, replace } from "./dom.js";
import { taskStatus } from "./status.js";

const COMPARED = {
  drift: "Drift",
  agreement: "Agrees",
  accuracy: "Accuracy",
  cosine: "Cosine",
  metric: "Metric",
  parameters: "Size",
};

function comparison(store) {
  const { cards } = store.get("verdict");
  const keys = Object.keys(COMPARED).filter((key) => cards.some((card) => card.key === key));
  const figures = (of) => keys.map((key) => html("td", of.find((card) => card.key === key)?.value));
  const kept = Object.entries(store.get("kept")).map(([name, plan]) => {
    const restore = html(
      "button.pe-link",
      { "aria-label": `Restore ${name}`, onclick: () => store.edit("restore", { name }) },
      "Restore",
    );
    return html(
      "tr",
      { title: plan.plan, "aria-current": String(plan.current) },
      html("th", name),
      figures(plan.cards),
      html("td", plan.current ? "in force" : restore),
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
      html("td", "in force"),
    );
  return [
    html(
      "tr.pe-quiet",
      html("th"),
      keys.map((key) => html("td", COMPARED[key])),
      html("td"),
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
    if (!name.reportValidity()) return;
    store.send("keep", { name: name.value });
    name.value = "";
  });
  name.addEventListener("keydown", (event) => event.key === "Enter" && keep.click());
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
  store.watch("kept verdict code figures task rerun", () => {
    const { text, error } = store.isCurrent("code") ? store.get("code") : {};
    replace(table, comparison(store));
    code.textContent = text ?? error ?? "…";
    copy.disabled = !text || store.isStale();
    keep.disabled = Boolean(store.get("task").running);
  });
  return [html(".pe-row", name, keep, copy), taskStatus(store, ["keep"]), table, code];
}
