"""HTML as the text that its reader would see, with tables, quotes and deletions kept."""

import re

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

from ringi.mail.limits import MAX_HTML, Unreadable

# Emphasis inside a code would split it: A-**10293**.
_UNMARKED = ["b", "strong", "i", "em", "u", "mark", "ins", "code", "tt", "small"]
_PICTURE = re.compile(r"""<img\b(?:[^<>"]++|"[^"<]*+")*+>""", re.I)
_EMBEDDED = re.compile(r"""data:(image/[\w.+-]{1,30});base64,([\w+/=\s]*+)""", re.I | re.A)
_LOCAL_LINK = re.compile(r"""\shref=(?:"(?!http)[^"<>]*+"|'(?!http)[^'<>]*+')""", re.I)
_STRUCK = re.compile(r"(<(?:span|font|p|div|td)\b(?=[^<>]*line-through)[^<>]*+>)([^<]++)", re.I)
_HUGE_SPAN = re.compile(r"""\s(?:col|row)span\s*+=\s*+["']?0*+(?:[3-9]\d|\d{3})\d*+["']?""", re.I)
_VANISHING = re.compile(r"""(?<=[\s;"'])(?:opacity|max-height)\s*+:\s*+0(?:px)?\s*+(?=[;"'!])""")
_TAG_WITH_STYLE = re.compile(r"<(?=[^<>]*?style)[^<>]*+>")
_STYLE = re.compile(r"<style\b[^<>]*+>(?:\s*+<!--)?([^<]*+)", re.I)
_BRACES = re.compile(r"([^{}]*+)([{}]|\Z)")
_HIDES = re.compile(r"(?<![\w-])(?:display\s*+:\s*+none|visibility\s*+:\s*+hidden)", re.I)
_SIMPLE_SELECTOR = re.compile(r"[a-z]{0,10}[.#][A-Za-z_][\w-]{0,60}", re.A)
_TABLE_TAG = re.compile(r"<(/?)(table|tbody|tr|td|th|blockquote)(?=[\s>])", re.I)
_ESCAPED = re.compile(r"\\([!-/:-@\[-`{}~])")
_NOT_ITS_OWN = ("<table", "<blockquote", "</blockquote")
_BLANK_LINES = re.compile(r"\n{3,}")


def embedded_pictures(html: str) -> list[tuple[str, str]]:
    """The media type and base64 of each picture that was pasted into the page."""
    return _EMBEDDED.findall(html) if "base64," in html else []


def render(html: str) -> str:
    if len(html) > MAX_HTML:
        html = _EMBEDDED.sub("data:", html)
    if len(html) > MAX_HTML:
        raise Unreadable(f"is too long: {len(html):,} characters of HTML, over {MAX_HTML:,}")
    html = _PICTURE.sub(lambda tag: " [picture] " if _is_enclosed(tag[0]) else " ", html)
    html = _without_layout_tables(_HUGE_SPAN.sub("", _LOCAL_LINK.sub("", html)))
    if "line-through" in html:
        html = _STRUCK.sub(r"\1<s>\2</s>", html)
    if "opacity" in html or "max-height" in html:
        html = _TAG_WITH_STYLE.sub(lambda tag: _VANISHING.sub("display:none", tag[0]), html)
    options = ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        br_in_tables=True,
        sup_symbol="^",  # or 10<sup>3</sup> reads as 103
        strip_tags=_UNMARKED,
        skip_images=True,
        include_blockquote_citations=False,
        exclude_selectors=_hidden_by_style_sheet(html),
        # Made for web pages, it would drop forms and footers.
        preprocessing=PreprocessingOptions(enabled=False),
    )
    try:
        result = convert(html, options)
    except Exception as error:
        raise Unreadable(f"is HTML that could not be read ({str(error)[:100]})") from None
    if any("depth" in str(warning.kind).lower() for warning in result.warnings):
        raise Unreadable("is HTML that is nested too deeply to read")
    text = _ESCAPED.sub(r"\1", result.content or "").replace("<br>", " / ")
    return _BLANK_LINES.sub("\n\n", "\n".join(line.rstrip() for line in text.split("\n")))


def _is_enclosed(tag: str) -> bool:
    return "cid:" in tag or "data:" in tag


def _without_layout_tables(html: str) -> str:
    """A table that only frames a page would put the page on one line, quotes and all."""
    open_tables: list[list[re.Match[str]]] = []
    framing: set[int] = set()
    for tag in _TABLE_TAG.finditer(html):
        name = tag[0].lower()
        if open_tables and name != "</table":
            open_tables[-1].append(tag)
        if name == "<table":
            open_tables.append([tag])
        elif name == "</table" and open_tables:
            tags = [*open_tables.pop(), tag]
            names = [inner[0].lower() for inner in tags[1:]]
            cells = names.count("<td") + names.count("<th")
            if cells <= names.count("<tr") or "<table" in names or "<blockquote" in names:
                own = [inner for inner in tags[1:] if inner[0].lower() not in _NOT_ITS_OWN]
                framing.update(inner.start() for inner in (tags[0], *own))
    if not framing:
        return html
    return _TABLE_TAG.sub(lambda tag: f"<{tag[1]}div" if tag.start() in framing else tag[0], html)


def _hidden_by_style_sheet(html: str) -> list[str]:
    """The converter sees only inline styles. Rules under `@media` hide from some readers only."""
    hidden = []
    for sheet in _STYLE.findall(html):
        opened: list[str] = []
        for text, brace in _BRACES.findall(sheet):
            if brace == "{":
                opened.append(text)
            elif brace and opened:
                selectors = opened.pop().rpartition("*/")[2]
                if not opened and _HIDES.search(text):
                    hidden += [selector.strip() for selector in selectors.split(",")]
    return [selector for selector in hidden if _SIMPLE_SELECTOR.fullmatch(selector)][:50]
