"""An Explorer's widget and its picture, which are made when it is first shown."""

from typing import TYPE_CHECKING, Any

from explorer.app.session import Session

if TYPE_CHECKING:
    from explorer.ui.picture import Picture
    from explorer.ui.widget import ExplorerWidget


class Display:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._widget: ExplorerWidget | None = None
        self._picture: Picture | None = None
        # Shown where no cell is named, as by a button's callback, so we cannot tell for how long.
        self.is_beyond_cells = False

    def open(self) -> "ExplorerWidget":
        return self._widget or self.switch(self._session)

    def switch(self, session: Session) -> "ExplorerWidget":
        """Make the widget of a model. The picture that the notebook has follows it from now on."""
        # ipywidgets is needed only from here on.
        from explorer.ui.picture import Picture
        from explorer.ui.widget import ExplorerWidget

        widget = ExplorerWidget(session)
        self._close_widget()
        self._session, self._widget, self._picture = session, widget, self._picture or Picture()
        session.on_change = widget.refresh_soon
        widget.keep_current(self._picture)
        return widget

    def live(self) -> dict[str, Any]:
        from explorer.ui.view import live_bundle

        return live_bundle(self.open().view)

    def still(self) -> str:
        """Return a picture of the plan in force, which no later change reaches."""
        from explorer.ui.picture import encoded_snapshot

        session = self._session
        return encoded_snapshot(session.name, session.run(session.plan))

    def show(self, live: dict[str, Any]) -> None:
        """The widget goes first, so that the browser draws it while we draw the picture."""
        from IPython.display import display

        self.open().refresh()
        display({**live, "text/plain": ""}, raw=True)
        if self._picture is not None:
            self._picture.show()

    def show_once(self, live: dict[str, Any], text: str) -> None:
        """Of a single output, nbconvert would keep the widget and drop the picture."""
        from IPython.display import display

        display({**live, "text/plain": ""}, raw=True)
        if self._picture is not None:
            self._picture.show_still(self.still(), text)

    def wait(self) -> None:
        for part in (self._widget, self._picture):
            if part is not None:
                part.wait()

    def close(self) -> None:
        self.is_beyond_cells = False
        self._close_widget()
        picture, self._picture = self._picture, None
        if picture is not None:
            picture.close()

    def _close_widget(self) -> None:
        widget, self._widget, self._session.on_change = self._widget, None, None
        if widget is not None:
            widget.close()
