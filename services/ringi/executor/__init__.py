"""Applies the allow-list and policy, and runs tools. It alone holds their credentials."""
