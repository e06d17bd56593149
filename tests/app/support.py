"""Driving the widget's Python side, without a browser."""


def shown(ex):
    return ex._display.open().view


def click(view, action, **details):
    view._handle_custom_msg({"action": action, **details}, [])


def card(view, key):
    return next(each for each in view.verdict["cards"] if each["key"] == key)


def messages_of(view):
    """Return a list that gathers the messages which the view sends, with their buffers."""
    sent = []
    view.send = lambda content, buffers=None: sent.append((content, buffers))
    return sent
