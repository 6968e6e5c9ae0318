"""What the services share: Kafka, the Redis store, the worker loop, telemetry and settings."""
