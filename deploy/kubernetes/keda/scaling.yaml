# KAFKA and PREFIX are filled in from the settings.
#
# Never zero: replicas also meet deadlines, which show as no lag. Never more than RINGI_PARTITIONS:
# the rest would get no work. Lag that stands still is a pause, which more replicas would not end.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: ringi-scaler
spec:
  secretTargetRef:
    - {parameter: sasl, name: ringi-scaler, key: sasl}
    - {parameter: tls, name: ringi-scaler, key: tls}
    - {parameter: username, name: ringi-scaler, key: username}
    - {parameter: password, name: ringi-scaler, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: ringi-planner
spec:
  scaleTargetRef: {name: ringi-planner}
  minReplicaCount: 2
  maxReplicaCount: 6
  triggers:
    - type: kafka
      authenticationRef: {name: ringi-scaler}
      metadata:
        bootstrapServers: KAFKA
        topic: PREFIX.emails
        consumerGroup: PREFIX.emails
        lagThreshold: "500"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
        version: 2.8.0
    - type: kafka
      authenticationRef: {name: ringi-scaler}
      metadata:
        bootstrapServers: KAFKA
        topic: PREFIX.turns
        consumerGroup: PREFIX.turns
        lagThreshold: "500"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
        version: 2.8.0
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: ringi-executor
spec:
  scaleTargetRef: {name: ringi-executor}
  minReplicaCount: 2
  maxReplicaCount: 6
  triggers:
    - type: kafka
      authenticationRef: {name: ringi-scaler}
      metadata:
        bootstrapServers: KAFKA
        topic: PREFIX.tool-calls
        consumerGroup: PREFIX.tool-calls
        lagThreshold: "500"
        offsetResetPolicy: earliest
        excludePersistentLag: "true"
        version: 2.8.0
