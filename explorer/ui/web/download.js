// Fetching an exported file through the kernel, whose disk the server may not share.

import { button, html } from "./dom.js";
import { formatBytes } from "./numbers.js";

function nextPiece(store, file, offset) {
  const token = String(Math.random()); // Every view of the widget hears the answer.
  return new Promise((resolve, reject) => {
    const stop = store.listen("message", (message) => {
      if (message.token !== token) return;
      stop();
      if (message.error) reject(new Error(message.error));
      else resolve(message.buffers[0]);
    });
    store.send("download", { file, offset, token });
  });
}

export function downloadButton(store, name, file, isOneOfSeveral) {
  const label = isOneOfSeveral ? `Download .${name.split(".").at(-1)}` : "Download";
  const control = button(label, download, name);

  async function download() {
    control.disabled = true;
    try {
      const pieces = [];
      for (let offset = 0, piece; (piece = await nextPiece(store, file, offset))?.byteLength;) {
        pieces.push(new Blob([piece]));
        offset += piece.byteLength;
        control.textContent = formatBytes(offset);
      }
      const href = URL.createObjectURL(new Blob(pieces));
      html("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      store.emit("message", { refusal: error.message });
    }
    control.textContent = label;
    control.disabled = false;
  }

  return control;
}
