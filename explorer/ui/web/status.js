// A long job's progress with Cancel, and then how it ended.

import { button, html, replace } from "./dom.js";
import { downloadButton } from "./download.js";

const AT_WORK = {
  fix: "Fixing",
  sensitivity: "Estimating",
  search: "Searching",
  keep: "Keeping",
  export: "Exporting",
};
const EARLIER = {
  search: "The plan has changed since this search.",
  export: "The plan has changed since this export. Export again to write the new one.",
};

export function taskStatus(store, names) {
  const [text, actions] = [html(".pe-grow"), html(".pe-row")];
  const cancel = button("Cancel", () => {
    store.send("cancel");
    cancel.disabled = true;
  });
  const root = html(".pe-status", { role: "status" }, text, actions, cancel);
  let isDismissed = false; // Until the next job.
  store.listen("task", () => (isDismissed &&= !store.get("task").running));
  store.watch("task", () => {
    const { name, running, step, message, bad, earlier, files = [] } = store.get("task");
    const dismiss = html(
      "button.pe-link",
      { "aria-label": "Dismiss", onclick: () => (root.hidden = isDismissed = true) },
      "✕",
    );
    root.hidden = isDismissed || !names.includes(name) || !(running || message);
    cancel.disabled &&= Boolean(running);
    if (root.hidden) {
      replace(text);
      replace(actions);
      return;
    }
    root.dataset.tone = running ? "busy" : bad ? "bad" : earlier ? "calm" : "good";
    replace(
      text,
      earlier && html("b", `${EARLIER[name]}\n`),
      running ? `${AT_WORK[name]}${step ? `: ${step}` : "…"}` : message,
    );
    replace(
      actions,
      !running && [
        files.map((file, place) => downloadButton(store, file, place, files.length > 1)),
        dismiss,
      ],
    );
    cancel.hidden = !running || ["keep", "export"].includes(name);
  });
  return root;
}
