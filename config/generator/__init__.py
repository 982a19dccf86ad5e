"""Makes the alert rules and the dashboards. Run `python -m config.generator` in the checkout."""
