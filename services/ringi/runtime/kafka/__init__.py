"""Reaching Kafka: its topics, sending and consuming."""
