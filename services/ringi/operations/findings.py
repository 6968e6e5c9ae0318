"""What a check of a deployment finds."""

from typing import Literal

from ringi.core.base import Value


class Finding(Value, frozen=True):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    """Unless all is well, it says what to do."""
