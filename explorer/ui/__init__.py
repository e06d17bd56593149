"""The widget, its plots and the report. Nothing else imports ipywidgets or matplotlib."""
