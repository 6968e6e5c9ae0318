"""Whether every provider will take a picture or a PDF. One that it refuses fails every turn."""

from io import BytesIO
from threading import Lock

from ringi.mail.limits import Unreadable

PDF = "application/pdf"
MAX_PICTURE_BYTES = 3_750_000  # 5 MB as base64
MAX_PICTURE_SIDE = 8000
MAX_PICTURES = 20  # With more in a request, the longest side allowed falls to 2000.
MAX_PDF_PAGES = 100
MAX_MEDIA_BYTES = 20_000_000  # As base64, this leaves room for text in a 32 MB request.

_MAX_PIXELS_DECODED = 200_000_000
_SIGNATURES = {
    b"\xff\xd8\xff": "image/jpeg",
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
    b"%PDF-": PDF,
}
_pdfium = Lock()  # PDFium must never run in two threads at once.


def media_type_of(data: bytes) -> str | None:
    """By content, since providers refuse a PNG that is labelled as a JPEG."""
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "image/webp"
    return next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)


class MediaAllowance:
    """What one email has used of a request's limits."""

    def __init__(self) -> None:
        self._bytes = self._pictures = self._pages = self._pixels = 0

    def admit(self, media_type: str, data: bytes) -> None:
        """Count a file in, or raise `Unreadable`."""
        if self._bytes + len(data) > MAX_MEDIA_BYTES:
            raise Unreadable(
                f"is past the limit of {MAX_MEDIA_BYTES // 10**6} MB of PDFs and pictures an email"
            )
        if media_type == PDF:
            pages = _count_pages(data)
            if self._pages + pages > MAX_PDF_PAGES:
                raise Unreadable(f"is past the limit of {MAX_PDF_PAGES} PDF pages an email")
            self._pages += pages
        else:
            self._check_picture(media_type, data)
            self._pictures += 1
        self._bytes += len(data)

    def _check_picture(self, media_type: str, data: bytes) -> None:
        if self._pictures == MAX_PICTURES or self._pixels > _MAX_PIXELS_DECODED:
            raise Unreadable("is past the limit of pictures in one email")
        if len(data) > MAX_PICTURE_BYTES:
            raise Unreadable(f"is a picture of more than {MAX_PICTURE_BYTES / 10**6} MB")
        from PIL import Image

        try:
            with Image.open(BytesIO(data), formats=[media_type[6:].upper()]) as picture:
                if max(picture.size) > MAX_PICTURE_SIDE:
                    raise Unreadable(f"is a picture of more than {MAX_PICTURE_SIDE} pixels a side")
                if media_type != "image/jpeg" and getattr(picture, "is_animated", False):
                    raise Unreadable("is an animation")
                # Only decoding finds a file that was cut short. A JPEG can be decoded small.
                picture.draft(None, (1, 1))
                self._pixels += picture.width * picture.height
                picture.load()
        except Unreadable:
            raise
        except Exception:  # Pillow raises many kinds for a bad file.
            raise Unreadable("is a damaged picture") from None


def _count_pages(data: bytes) -> int:
    import pypdfium2

    with _pdfium:
        try:
            document = pypdfium2.PdfDocument(data)
        except pypdfium2.PdfiumError as error:
            locked = "password" in str(error).lower()
            raise Unreadable("is an encrypted PDF" if locked else "is a damaged PDF") from None
        try:
            # One that only forbids printing opens with no password, but is encrypted all the same.
            if pypdfium2.raw.FPDF_GetSecurityHandlerRevision(document) != -1:
                raise Unreadable("is an encrypted PDF")
            return len(document)
        finally:
            document.close()
