"""The two wrappings that hide a whole message from a MIME parser: S/MIME and winmail.dat."""

from ringi.mail.contents import Contents
from ringi.mail.limits import Unreadable

_TNEF = b"\x78\x9f\x3e\x22"


def open_smime(data: bytes) -> bytes:
    """The message inside a signature. The signature is not verified, and proves nothing here."""
    from asn1crypto.cms import ContentInfo

    try:
        wrapped = ContentInfo.load(data)
        if wrapped["content_type"].native != "signed_data":
            raise Unreadable("is encrypted")
        return bytes(wrapped["content"]["encap_content_info"]["content"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise Unreadable("is damaged S/MIME") from None


def open_tnef(contents: Contents, data: bytes) -> bool:
    return False
