apiVersion: 1

datasources:
  - name: ckptmon-prometheus
    uid: ckptmon-prometheus # the Grafana alert rules refer to this
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s # the scrape interval

  # For the dashboards' history rows. Make the role with config/grafana/reader.sql.
  - name: ckptmon-postgres
    uid: ckptmon-postgres
    type: grafana-postgresql-datasource
    url: 127.0.0.1:5432
    user: ckptmon_reader
    jsonData:
      database: ckptmon
      sslmode: disable # verify-full for a database on another host
      postgresVersion: 1500
    secureJsonData:
      password: $CKPTMON_READER_PASSWORD # from Grafana's environment
