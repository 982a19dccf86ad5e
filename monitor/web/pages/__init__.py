"""The pages and the one-file report: views of `monitor.reports`, drawn with Jinja and Plotly."""
