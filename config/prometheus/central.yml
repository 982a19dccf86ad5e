# A Prometheus that gathers from the Prometheus of each site, for sites that share no database. See docs/alerts.md.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - ckptmon.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: ckptmon-sites # CkptmonSiteUnreachable looks for this name
    metrics_path: /federate
    params:
      "match[]": ['{job="ckptmon"}']
    honor_labels: true # keeps job="ckptmon"
    honor_timestamps: false # or a series that has gone, as after `ckptmon ack`, would linger for five minutes
    static_configs:
      # One entry for each site's Prometheus. The label goes to the series that come without one.
      - targets: ["prometheus.lab-a.example:9090"]
        labels: { site: lab-a }
      - targets: ["prometheus.lab-b.example:9090"]
        labels: { site: lab-b }
