// The samples whose output changed most, before and after.

import { html, placeholder, replace } from "./dom.js";
import { formatDrift } from "./numbers.js";

const STRENGTH = /^([\d.]+%|similarity \S+)$/; // It goes with an answer, and always differs.

function picture({ png }, alt) {
  return html("img.pe-picture", { src: `data:image/png;base64,${png}`, alt });
}

// Words that differ from the other answer's are marked.
function answer(title, ours, theirs) {
  const words = ours.png
    ? picture(ours, title)
    : ours.map((word, slot) =>
        html(
          STRENGTH.test(word) ? "span.pe-quiet" : word === theirs[slot] ? "span" : "mark",
          word.replaceAll("\n", "↵").trim() || "␣",
        ),
      );
  return html(".pe-answer", html("span.pe-quiet", title), html(".pe-words", words));
}

function sampleCard({ sample, drift, input, label, before, after, differs }) {
  const facts = [
    `Sample ${sample}`,
    label && `labelled ${label}`,
    `drift ${formatDrift(Number(drift))}`,
  ]
    .filter(Boolean)
    .join(", ");
  const text = typeof input === "string" && html(".pe-prompt", { title: input }, input);
  const answers = html(
    ".pe-answers",
    answer("before", before, after),
    answer("after", after, before),
  );
  return html(
    differs ? ".pe-sample.pe-differs" : ".pe-sample",
    input?.png && picture(input, "The input"),
    html(".pe-grow", html(".pe-quiet", facts), text, answers),
  );
}

function whyNoSamples(store) {
  const { value } = store.get("verdict").cards.find((card) => card.key === "drift");
  return value === formatDrift(NaN)
    ? "The outputs have nothing to compare."
    : "Every sample's output is the reference's.";
}

export function changedSamples(store) {
  const list = html(".pe-samples.pe-measured");
  store.watch("changes figures verdict", () => {
    const { samples, error } = store.isCurrent("changes") ? store.get("changes") : {};
    if (!samples) return replace(list, placeholder(error ?? "Comparing the samples…"));
    if (!samples.length) return replace(list, placeholder(whyNoSamples(store)));
    const heading = html(
      ".pe-quiet",
      "The samples whose ",
      html("b", samples[0].output),
      " changed most",
    );
    replace(list, heading, samples.map(sampleCard));
  });
  return list;
}
