// Mending the cell's outputs on a page that was reloaded. It acts for the model, since a cell that
// is out of sight has no view, and only in JupyterLab and Notebook 7, which show it their cells.

const CHECKS = [1, 2, 4, 8, 16, 32, 64]; // Seconds after the model has loaded.

// Yields a cell's outputs and the place of the snapshot, for each cell that shows the widget.
function* ownSnapshots(model) {
  const id = model.get("snapshot").metadata?.explorer_snapshot;
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? [])
    for (let place = 0; id && place < (outputs?.length ?? 0); place += 1)
      if (outputs.get(place).metadata.explorer_snapshot === id) yield [outputs, place];
}

// The page has forgotten the display ids by which the kernel updates the saved snapshot.
export function followSnapshot(model) {
  function update() {
    const { data, metadata } = model.get("snapshot");
    for (const [outputs, place] of ownSnapshots(model))
      if (outputs.get(place).data["text/html"] !== data["text/html"])
        outputs.set(place, { output_type: "display_data", data, metadata });
  }

  model.on("change:snapshot", update);
  update();
}

// A slow page may give up on the model just as it arrives. Setting the output again redraws it.
export function redrawIfNotFound(model, hasView) {
  function check() {
    const shown = [...document.querySelectorAll(".jp-OutputArea-output.jupyter-widgets")];
    if (hasView() || !shown.some((each) => each.textContent.endsWith("model not found"))) return;
    for (const [outputs, place] of ownSnapshots(model))
      if (place > 0) outputs.set(place - 1, outputs.get(place - 1).toJSON());
  }

  for (const delay of CHECKS) setTimeout(check, 1000 * delay);
}
