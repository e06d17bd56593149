// A language model's prompt box, and the menu for its KV cache.

import { button, dropdown, html } from "./dom.js";
import { shortName } from "./formats.js";
import { submitting, taskStatus } from "./status.js";

export function cacheControls(store) {
  if (!store.cache_formats.length) return null;
  const entries = store.cache_formats.map((name) => [name, shortName(name)]);
  const menu = dropdown("KV cache", { "": "as the layers", ...Object.fromEntries(entries) });
  menu.addEventListener("change", () => store.edit("set_kv_cache", { value: menu.value || null }));
  store.watch("plan", () => {
    const { title, lacks_caches } = store.target();
    menu.value = store.kvCache() ?? "";
    for (const option of menu.options) {
      option.disabled = lacks_caches.includes(option.value);
      option.title = option.disabled ? `${title} has no such cache` : "";
    }
  });
  const title = "The format of the keys and values that are kept from token to token";
  return html(".pe-row.pe-target", html("label.pe-row", { title }, "KV cache", menu));
}

export function promptBox(store) {
  if (!store.takes_prompts) return null;
  const prompt = html("input.pe-field.pe-grow", {
    "aria-label": "Prompt",
    placeholder: "A prompt, for the plan and for the reference",
    required: "",
  });
  const count = html("input.pe-field.pe-limit", {
    type: "number",
    "aria-label": "Most new tokens",
    title: "The most new tokens",
    min: 1,
    required: "",
    value: 48,
  });
  const kind = dropdown("Kind of prompt", { chat: "as a chat", text: "as plain text" });
  const ask = () => {
    if (!prompt.reportValidity() || !count.reportValidity()) return;
    const is_chat = store.chats && kind.value === "chat";
    store.send("generate", { prompt: prompt.value, tokens: count.valueAsNumber, is_chat });
  };
  const start = button("Generate", ask, "Decode greedily with both", ".pe-primary");
  const form = html(".pe-row.pe-ask", prompt, store.chats && kind, count, start);
  return [submitting(store, form, start), taskStatus(store, ["generate"])];
}
