// The model's name, the headline figures, and beneath them the findings with Fix.

import { button, html, replace, replaceIfChanged } from "./dom.js";
import { counted, formatDrift } from "./numbers.js";
import { filterLink, taskStatus } from "./status.js";

export function titleLine(store) {
  const run = html("span.pe-quiet.pe-run.pe-measured");
  store.watch("verdict", () => {
    const { title, value, detail } = store.get("verdict").cards.find(isOfTheRun);
    replace(run, html("span", `${title} in ${value} on the `), detail);
  });
  return html(
    ".pe-title-line",
    html("b", { role: "heading", "aria-level": 3, title: store.name }, store.name),
    html("span.pe-quiet", `measured on ${counted(store.samples, "sample")}`),
    run,
  );
}

function isOfTheRun(card) {
  return card.key === "time";
}

export function verdictCards(store) {
  const root = html(".pe-cards");
  store.watch("verdict rerun", () => {
    const { estimate, error } = store.get("rerun");
    const figures = store.get("verdict").cards.filter((card) => !isOfTheRun(card));
    const cards = figures.map((card) => {
      let { title, value, detail, bad } = card;
      const isEstimate = card.key === "drift" && estimate != null;
      if (card.key === "drift" && store.isStale())
        detail = error || store.trouble() === "gone" ? "of an earlier plan" : "measuring…";
      if (isEstimate)
        [title, value, bad] = ["Estimated drift", `≈ ${formatDrift(Number(estimate))}`, false];
      const classes = `.pe-card.pe-card-${card.key}${bad ? ".pe-bad" : ""}${isEstimate ? ".pe-estimate" : ""}`;
      return html(
        classes,
        { title: `${title}: ${value}, ${detail}` },
        html("span", title),
        html("b", value),
        html("span", detail),
      );
    });
    replaceIfChanged(root, cards);
  });
  return root;
}

export function findings(store) {
  const lead = html(".pe-grow");
  const toggles = html(".pe-row");
  const list = html(".pe-finding-list");
  const fix = button(
    "Fix",
    () => store.send("fix"),
    "Widen just the layers whose values do not fit",
    ".pe-primary",
  );
  const line = html(".pe-findings", html(".pe-row", lead, toggles, fix), list);
  let opened = null;

  function sentence({ message, layer }) {
    if (layer == null) return html(".pe-finding", message);
    return html(
      "button.pe-finding",
      { title: "Show this layer", onclick: () => store.reveal(layer) },
      message,
    );
  }

  function allClear(hasHarmless) {
    return hasHarmless
      ? "No finding does harm."
      : "No findings: nothing overflows or vanishes on these inputs.";
  }

  // Beside a figure in red, "no findings" alone would read as a contradiction.
  function rounding(hasHarmless) {
    return html(
      "button.pe-finding",
      { onclick: () => store.emit("show", "Sensitivity") },
      `${allClear(hasHarmless)} The drift comes from rounding, and Sensitivity shows which layers cause it.`,
    );
  }

  function draw() {
    const { findings: all, notes, repair, can_fix, cards, is_measured } = store.get("verdict");
    const { error } = store.get("rerun");
    const harmful = all.filter((each) => !each.harmless);
    const harmless = all.filter((each) => each.harmless);
    const remarks = notes.map((message) => ({ message }));
    const isRed = cards.some((card) => card.bad);
    // The one sentence that is always in sight. A note gives way to what explains a red figure.
    const first =
      (error && { message: error }) ||
      (repair && (repair.broken || !isRed) && repair) ||
      harmful.shift() ||
      (!is_measured && { message: "Nothing could be compared with the reference." }) ||
      (!isRed && remarks.shift());
    if (repair && first !== repair) remarks.unshift(repair);
    const isBad = error || isRed || repair?.broken || all.some((each) => !each.harmless);
    const groups = {
      harmful: [harmful, `${harmful.length} more`],
      harmless: [harmless, `${harmless.length} harmless`],
      notes: [remarks, counted(remarks.length, "note")],
    };
    const toggle = ([name, [items, label]]) => {
      const onclick = () => {
        opened = opened === name ? null : name;
        draw();
      };
      return (
        items.length > 0 &&
        html("button.pe-link", { "aria-expanded": String(opened === name), onclick }, label)
      );
    };
    line.dataset.tone = isBad ? "bad" : repair ? "good" : first ? "note" : "calm";
    line.classList.toggle("pe-current", Boolean(error));
    const hasHarmless = harmless.length > 0;
    replace(
      lead,
      !first && isRed
        ? rounding(hasHarmless)
        : sentence(first || { message: allClear(hasHarmless) }),
    );
    const changes = repair && store.get("changed").length > 0 && filterLink(store, "changed");
    replace(toggles, changes, Object.entries(groups).map(toggle));
    replace(list, groups[opened]?.[0].map(sentence));
    line.hidden = Boolean(store.get("task").running) && store.get("task").name === "fix";
    fix.hidden = !can_fix;
    fix.disabled = Boolean(store.get("task").running) || store.isStale();
  }

  store.watch("verdict rerun task changed", draw);
  return [line, taskStatus(store, ["fix"])];
}
