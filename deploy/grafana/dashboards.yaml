apiVersion: 1
providers:
  - name: Ringi
    type: file
    options: {path: /etc/grafana/dashboards}
