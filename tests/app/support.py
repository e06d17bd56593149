"""Driving the widget's Python side, without a browser."""


def shown(ex):
    return ex._display.open().view


def click(view, action, **details):
    """Return the answer, with its buffers."""
    answers = []
    view.send = lambda content, buffers=None: answers.append({**content, "buffers": buffers})
    view._handle_custom_msg({"action": action, "id": "click", **details}, [])
    (answer,) = answers
    assert answer["id"] == "click"
    return answer


def run_job(ex, action, **details):
    """Click, wait for the job, and return every line's outcome."""
    view = shown(ex)
    assert "refusal" not in click(view, action, **details)
    ex.wait()
    return view.outcomes


def exported(ex, path):
    """Click Export, and return the outcome of writing that file."""
    return run_job(ex, "export", path=str(path))[str(path)]


def card(view, key):
    return next(each for each in view.verdict["cards"] if each["key"] == key)
