"""Holds confirmations, verifies and applies decisions. It alone holds the decision keys."""
