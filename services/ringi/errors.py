"""The exceptions that users see or raise."""


class RingiError(Exception):
    """A problem that a person can fix. The message says how, and is shown with no traceback."""


class Unreachable(RingiError):
    """Kafka or Redis does not answer. A command gives up, and a service waits."""


class NotPerformed(Exception):
    """Raised by a tool to say that nothing happened. The model reads the message and may retry.

    From a write, every other exception means that nobody knows whether it happened.
    """
