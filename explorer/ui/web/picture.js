// Keeping the saved notebook's picture current on a page that was reloaded, which has forgotten
// the display ids by which the kernel updates an output.

function updatePicture(model) {
  const { data, metadata } = model.get("picture");
  const cells = model.widget_manager?.context?.model?.cells; // Of JupyterLab and Notebook 7.
  if (!data || !cells) return;
  for (const { outputs } of cells) {
    for (let place = 0; place < (outputs?.length ?? 0); place += 1) {
      const output = outputs.get(place);
      const isOurs = output.metadata.explorer_picture === metadata.explorer_picture;
      if (isOurs && output.data["text/html"] !== data["text/html"])
        outputs.set(place, { output_type: "display_data", data, metadata });
    }
  }
}

// It is for the model, since a cell that is out of sight has no view.
export function followPicture(model) {
  model.on("change:picture", () => updatePicture(model));
  updatePicture(model);
}
