"""An Explorer's widget and its snapshot, which are made when it is first shown."""

from typing import TYPE_CHECKING, Any

from explorer.app.session import Session

if TYPE_CHECKING:
    from explorer.ui.snapshot import Snapshot
    from explorer.ui.widget import ExplorerWidget


class Display:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._widget: ExplorerWidget | None = None
        self._snapshot: Snapshot | None = None
        # Shown where no cell is named, as by a button's callback, so we cannot tell for how long.
        self.is_outside_cells = False

    def open(self) -> "ExplorerWidget":
        return self._widget or self.switch(self._session)

    def switch(self, session: Session) -> "ExplorerWidget":
        """Make the widget of a model. The snapshot that the notebook has follows it from now on."""
        # ipywidgets is needed only from here on.
        from explorer.ui.snapshot import Snapshot
        from explorer.ui.widget import ExplorerWidget

        widget = ExplorerWidget(session)
        self._close_widget()
        self._session, self._widget, self._snapshot = session, widget, self._snapshot or Snapshot()
        session.editor.on_change = widget.refresh_soon
        widget.keep_current(self._snapshot)
        return widget

    def live(self) -> dict[str, Any]:
        from explorer.ui.view import live_bundle

        return live_bundle(self.open().view)

    def snapshot_png(self) -> str:
        """Return a snapshot of the plan in force, as PNG in base64."""
        from explorer.ui.snapshot import encoded_snapshot

        session = self._session
        return encoded_snapshot(session.name, session.run(session.editor.plan))

    def show(self, live: dict[str, Any]) -> None:
        """Display the widget, and then the snapshot, which is drawn while the browser works."""
        from IPython.display import display

        self.open().refresh()
        display({**live, "text/plain": ""}, raw=True)
        if self._snapshot is not None:
            self._snapshot.show()

    def show_once(self, live: dict[str, Any], text: str) -> None:
        """Display both where no cell is named. From one output, nbconvert drops the snapshot."""
        from IPython.display import display

        display({**live, "text/plain": ""}, raw=True)
        if self._snapshot is not None:
            self._snapshot.show_static(self.snapshot_png(), text)

    def wait(self) -> None:
        for part in (self._widget, self._snapshot):
            if part is not None:
                part.wait()

    def close(self) -> None:
        self.is_outside_cells = False
        self._close_widget()
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is not None:
            snapshot.close()

    def _close_widget(self) -> None:
        widget, self._widget, self._session.editor.on_change = self._widget, None, lambda: None
        if widget is not None:
            widget.close()
