# Work arrives through Kafka, so nothing needs to connect to a pod but Prometheus and the inbox's users.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ringi-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: ringi}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ringi-inbox
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: approval}
  ingress:
    - ports: [{port: http}]
