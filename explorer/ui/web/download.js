// Fetching an exported file through the kernel, whose disk the server may not share.

import { button, html } from "./dom.js";
import { formatBytes } from "./numbers.js";

export function downloadButton(store, { id, files }, file) {
  const name = files[file];
  const label = files.length > 1 ? `Download .${name.split(".").at(-1)}` : "Download";
  const control = button(label, download, name);

  // Gives nothing if a piece is refused or lost, of which the store tells the user.
  async function fetched() {
    const pieces = [];
    for (let size = 0; ;) {
      const answer = await store.send("download", { outcome: id, file, piece: pieces.length });
      if (answer.refusal || answer.lost) return null;
      const [piece] = answer.buffers;
      if (!piece?.byteLength) return new Blob(pieces);
      pieces.push(new Blob([piece]));
      control.textContent = formatBytes((size += piece.byteLength));
    }
  }

  async function download() {
    control.disabled = true;
    const content = await fetched();
    if (content) {
      const href = URL.createObjectURL(content);
      html("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    }
    control.textContent = label;
    control.disabled = false;
  }

  return control;
}
