# Scales the planner and the executor on their lag. The cluster needs KEDA.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: [scaling.yaml]

patches:
  # Or every `kubectl apply` would scale them back to two.
  - target: {kind: Deployment, name: ringi-(planner|executor)}
    patch: |
      - {op: remove, path: /spec/replicas}

replacements:
  - source: {kind: ConfigMap, name: ringi-settings, fieldPath: data.RINGI_TOPIC_PREFIX}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.topic, spec.triggers.*.metadata.consumerGroup]
        options: {delimiter: ., index: 0}
  - source: {kind: ConfigMap, name: ringi-settings, fieldPath: data.RINGI_KAFKA}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.*.metadata.bootstrapServers]
