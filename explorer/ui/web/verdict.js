// The model's name, the headline figures, and beneath them the findings with Fix.

import { button, html, replace, replaceIfChanged } from "./dom.js";
import { counted, formatDrift } from "./numbers.js";
import { cacheControls } from "./prompt.js";
import { measuredOn, refinedMark } from "./refined.js";
import { filterLink, taskStatus } from "./status.js";
import { targetControls } from "./target.js";

export function titleLine(store) {
  const run = html("span.pe-quiet.pe-run.pe-measured");
  const basis = html("span.pe-quiet.pe-measured");
  const refined = filterLink(store, "refined", "");
  refined.classList.add("pe-measured", "pe-row");
  refined.title = "This plan is fitted to the data, and so is each format that you now choose";
  store.watch("verdict figures", () => {
    const { cards, samples, refined: isRefined } = store.get("verdict");
    const { title, value, detail } = cards.find(isOfTheRun);
    const count = store.get("figures").refined.filter((methods) => methods.length).length;
    replace(run, html("span", `${title} in ${value} on the `), detail);
    replace(basis, measuredOn(store, samples));
    replace(refined, refinedMark(), `${counted(count, "layer")} refined`).hidden = !isRefined;
  });
  return html(
    ".pe-title-line",
    html("b", { role: "heading", "aria-level": 3, title: store.name }, store.name),
    targetControls(store),
    cacheControls(store),
    basis,
    refined,
    run,
  );
}

function isOfTheRun(card) {
  return card.key === "time";
}

export function verdictCards(store) {
  const root = html(".pe-cards");
  store.watch("verdict rerun plan", () => {
    const { estimate, error } = store.get("rerun");
    const partial = store.partial();
    const atWork = store.get("plan").refined ? "refining…" : "measuring…";
    const figures = store.get("verdict").cards.filter((card) => !isOfTheRun(card));
    const cards = figures.map((card) => {
      let { title, value, detail, bad } = card;
      const isEstimate = card.key === store.measure && estimate != null;
      if (card.key === store.measure && store.isStale())
        detail = error || store.trouble() === "gone" ? "of an earlier plan" : atWork;
      if (isEstimate)
        [title, value, bad] = [
          `Estimated ${store.errorName}`,
          `≈ ${formatDrift(Number(estimate))}`,
          false,
        ];
      const soFar = partial?.values[card.key];
      if (soFar) {
        detail = `partial: ${partial.done} of ${partial.batches} batches`;
        [value, bad] = [soFar, false];
      }
      const mark = soFar ? ".pe-estimate.pe-so-far" : isEstimate ? ".pe-estimate" : "";
      const classes = `.pe-card.pe-card-${card.key}${bad ? ".pe-bad" : ""}${mark}`;
      return html(classes, html("span", title), html("b", value), html("span", detail));
    });
    replaceIfChanged(root, cards);
  });
  return root;
}

// Returns the one sentence that is always in sight, with its tone, and the groups of the others.
function ranked({ findings: all, notes, repair, unmeasured, cards }, error) {
  const isRed = cards.some((card) => card.bad);
  const harmful = all.filter((each) => !each.harmless);
  const harmless = all.filter((each) => each.harmless);
  const gap = unmeasured && { message: unmeasured };
  const remarks = notes.map((message) => ({ message }));
  const clear = harmless.length
    ? "No finding does harm."
    : "No findings: nothing overflows or vanishes on these inputs.";
  const rounding = {
    message: `${clear} The drift comes from rounding, and Sensitivity shows which layers cause it.`,
    panel: "Sensitivity",
  };
  // What explains a red figure comes before any note.
  const [first, tone] = [
    [error && { message: error }, "bad"],
    [(repair?.broken || harmful.length > 0) && repair, "bad"],
    [harmful[0], "bad"],
    [gap, isRed ? "bad" : "question"],
    [isRed && rounding, "bad"],
    [repair, "good"],
    [remarks[0], "note"],
    [{ message: clear }, "calm"],
  ].find(([sentence]) => sentence);
  const rest = (sentences) => sentences.filter((each) => each && each !== first);
  const [more, further] = [rest(harmful), rest([repair, gap, ...remarks])];
  const groups = {
    harmful: [more, `${more.length} more`],
    harmless: [harmless, `${harmless.length} harmless`],
    notes: [further, counted(further.length, "note")],
  };
  return { first, tone, groups };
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

  function sentence({ message, layer, panel }) {
    if (panel)
      return html("button.pe-finding", { onclick: () => store.emit("show", panel) }, message);
    if (layer == null) return html(".pe-finding", message);
    return html(
      "button.pe-finding",
      { title: "Show this layer", onclick: () => store.reveal(layer) },
      message,
    );
  }

  function toggle([name, [items, label]]) {
    const onclick = () => {
      opened = opened === name ? null : name;
      draw();
    };
    return (
      items.length > 0 &&
      html("button.pe-link", { "aria-expanded": String(opened === name), onclick }, label)
    );
  }

  function draw() {
    const [verdict, { error }, task] = ["verdict", "rerun", "task"].map(store.get);
    const { first, tone, groups } = ranked(verdict, error);
    const hasWidened = verdict.repair && store.get("changed").length > 0;
    line.dataset.tone = tone;
    line.classList.toggle("pe-current", Boolean(error));
    replace(lead, sentence(first));
    replace(
      toggles,
      hasWidened && filterLink(store, "changed"),
      Object.entries(groups).map(toggle),
    );
    replace(list, groups[opened]?.[0].map(sentence));
    line.hidden = task.name === "fix";
    fix.hidden = !verdict.can_fix;
    fix.disabled = Boolean(task.running) || store.isStale();
  }

  store.watch("verdict rerun task changed", draw);
  return [line, taskStatus(store, ["fix"])];
}
