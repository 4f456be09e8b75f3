apiVersion: 1
providers:
  - name: Ullage
    type: file
    options:
      path: /etc/grafana/dashboards
