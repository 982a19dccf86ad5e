# Critical alerts page, warnings go to chat, and findings set to "info" notify nobody. Put in your own receivers.
route:
  receiver: chat
  # Not by stream: a fault in fifty clients is one message.
  group_by: [alertname, site]
  group_wait: 10s
  group_interval: 2m
  repeat_interval: 12h
  routes:
    - matchers: ['severity="critical"']
      receiver: pager
      repeat_interval: 4h
    - matchers: ['severity="info"']
      receiver: nobody

inhibit_rules:
  # Without a database the queue grows; that needs no second message.
  - source_matchers: ['alertname="CkptmonDatabaseAway"']
    target_matchers: ['alertname="CkptmonBacklog"']
    equal: [site, instance]

receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/chat
  - name: nobody
