"""Makes the alerts, dashboards, sample configuration and docs of rules. Run `python -m config.generator`."""
