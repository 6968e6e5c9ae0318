# Has Prometheus scrape every replica. The cluster needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [pod-monitor.yaml]

replacements:
  - source: {kind: ConfigMap, name: ringi-settings, fieldPath: data.RINGI_TOPIC_PREFIX}
    targets:
      - select: {kind: PodMonitor}
        fieldPaths: [spec.podMetricsEndpoints.0.relabelings.0.replacement]
        options: {delimiter: /, index: 1}
