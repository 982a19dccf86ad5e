apiVersion: 1

providers:
  - name: ckptmon
    folder: ckptmon
    type: file
    options:
      path: /var/lib/grafana/dashboards/ckptmon
