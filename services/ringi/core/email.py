"""An email as an agent sees it, and the reply drafted for it."""

from typing import Literal

import msgspec

from ringi.core.base import Json, Value

DEFAULT_CHARSETS = ("utf-8", "cp932")
"""Tried on a text attachment that declares none."""


class Attachment(Value, frozen=True):
    """A file in an email. The model gets its `text` or its `data`, or is told why it cannot."""

    name: str
    media_type: str
    size: int
    text: str | None = None
    data: bytes | None = None
    """A PDF or a picture. It is stored apart from the run, and only the planner loads it."""
    unseen: str | None = None

    @property
    def is_media(self) -> bool:
        """Whether the model gets it as a picture or a PDF, even once `data` is stored apart."""
        return self.text is None and self.unseen is None


class Email(Value, frozen=True):
    text: str
    """The whole body. Every line of quoted history starts with `>`."""
    id: str | None = None
    """The producer's id for the event, if it gave one."""
    message_id: str | None = None
    """With its angle brackets, as are the `references`."""
    references: tuple[str, ...] = ()
    """The messages this one follows, oldest first, ending with its In-Reply-To."""
    sender: str | None = None
    """The bare From address."""
    sender_name: str | None = None
    reply_to: str | None = None
    """Where a reply goes, when that is not the sender."""
    to: tuple[str, ...] = ()
    subject: str = ""
    date: str | None = None
    attachments: tuple[Attachment, ...] = ()
    kind: Literal["human", "auto_reply", "bounce"] = "human"
    unreadable: str | None = None
    """Why the text cannot be trusted. Such an email never reaches the model."""
    metadata: Json = {}

    @property
    def own_id(self) -> str | None:
        return self.id or self.message_id

    @property
    def reply_address(self) -> str | None:
        return self.reply_to or self.sender

    @property
    def new_text(self) -> str:
        """What the sender wrote this time, without quoted history."""
        return "\n".join(line for line in self.text.split("\n") if not line.startswith(">")).strip()


class Draft(msgspec.Struct, frozen=True):
    """A reply, ready to send. The model writes `text`; code sets everything else."""

    to: tuple[str, ...]
    subject: str
    text: str
    in_reply_to: str | None
    references: tuple[str, ...]
    message_id: str
    """Send the reply under this Message-ID, and answers to it always find their thread."""
