# A Prometheus that scrapes daemons. See docs/alerts.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ckptmon.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: ckptmon # the alerts and dashboards look for this name
    static_configs:
      # One entry for each daemon. The label must equal that daemon's `site` setting, since the dashboards use one
      # menu for metrics and for SQL. With a single daemon you can leave it out.
      - targets: ["127.0.0.1:9753"]
        # labels: { site: lab-a }
