apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ringi
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ringi}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      # The alerts and the dashboard tell agents apart by job. PREFIX comes from the settings.
      relabelings:
        - {action: replace, targetLabel: job, replacement: ringi/PREFIX}
