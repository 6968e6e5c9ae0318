import pytest

from tests.mail.building import event, html, read

OUTLOOK = "From: Ken <k@a.example>\nSent: Monday, May 3, 2027 9:00 AM\nTo: Sales\nSubject: Order\n"
OUTLOOK_JA = "差出人: 佐藤 <k@a.example>\n送信日時: 2027年5月3日 9:00\n宛先: 営業\n件名: 注文\n"
GMAIL = "On Mon, May 3, 2027 at 9:00 AM Ken <k@a.example> wrote:"


@pytest.mark.parametrize(
    "history",
    [
        f"{OUTLOOK}\nSend 30",
        f"________________________________\n{OUTLOOK}\nSend 30",
        f"-----Original Message-----\n{OUTLOOK}\nSend 30",
        f"{OUTLOOK_JA}\nSend 30",
        "-------- 元のメッセージ --------\nSend 30",
        "*From:* Ken\n*Sent:* Monday\n*To:* a@b.example;\nc@d.example\n*Subject:* x\n\nSend 30",
        "From: Ken <k@a.example>\nDate: Monday\nSubject: Order\nTo: Sales\n\nSend 30",
        f"{GMAIL}\n\n> Send 30",
        f"{GMAIL}\n\nSend 30",
        "On Mon, May 3, 2027 at 9:00 AM Ken <\nk@a.example> wrote:\n\n> Send 30",
        "2027年5月3日(月) 9:00 佐藤 <k@a.example>:\n> Send 30",
        "> 2027/05/03 9:00、佐藤 <k@a.example>のメール:\n>\n> Send 30",
        "＞Send 30",
        f"{OUTLOOK}\n---------- Forwarded message ---------\n{OUTLOOK}\nSend 30",
    ],
)
def test_quoted_history_is_kept_but_is_not_new(history):
    email = event(subject="RE: Order", text=f"Make it 120.\n\n{history}")
    assert email.new_text.rstrip("_\n") == "Make it 120."
    assert "Send 30" in email.text


@pytest.mark.parametrize(
    "history",
    [
        f'<div class="gmail_quote"><div>{GMAIL}</div><blockquote>Send 30</blockquote></div>',
        '<blockquote type="cite"><table><tr><td>Send 30</td><td>x</td></tr></table></blockquote>',
        "<hr><div id=divRplyFwdMsg><b>From:</b> Ken<br><b>Sent:</b> Monday<br><b>To:</b> Sales<br>"
        "<b>Subject:</b> Order</div><div>Send 30</div>",
        "<p>&gt; Send 30</p>",
        "<table><tr><td><blockquote>Send 30<br>now</blockquote></td></tr></table>",
        "<table><tr><td><b>From:</b> Ken<br>Sent: Monday<br>To: Sales<br>Subject: Order<br><br>"
        "Send 30</td></tr></table>",
    ],
)
def test_history_in_html_is_marked_too(history):
    email = read(html(f"<div>Make it 120.</div>{history}"), subject="Re: Order")
    assert "Make it 120." in email.new_text
    assert "Send 30" not in email.new_text
    assert "Send 30" in email.text


@pytest.mark.parametrize("opening", [GMAIL, f"-----Original Message-----\n{OUTLOOK}"])
def test_answers_between_quotes_are_new(opening):
    email = event(subject="Re: Order", text=f"{opening}\n> How many?\n120\n> When?\nFriday")
    assert email.new_text == "120\nFriday"


@pytest.mark.parametrize(
    ("subject", "forward"),
    [
        ("FW: Order", f"{OUTLOOK}\nSend 30"),
        ("[EXT] FW: Order", f"-----Original Message-----\n{OUTLOOK}\nSend 30"),
        ("転送: 注文", f"{OUTLOOK_JA}\nSend 30"),
        ("Can you supply this?", f"---------- Forwarded message ---------\n{OUTLOOK}\nSend 30"),
        ("Fwd: Order", "Begin forwarded message:\n\n> From: Ken\n> Subject: Order\n>\n> Send 30"),
        ("Order", "> Begin forwarded message:\n>\n> From: Ken\n>\n> Send 30"),
        ("Fwd: Order", "> 転送されたメッセージ:\n>\n> 差出人: 佐藤\n>\n> Send 30"),
        ("FW: Order", f"{OUTLOOK.replace('Order', 'FW: Order')}\nFYI\n\n{OUTLOOK}\nSend 30"),
    ],
)
def test_a_forward_is_not_history(subject, forward):
    assert "Send 30" in event(subject=subject, text=f"Please handle.\n\n{forward}").new_text


def test_history_inside_a_forward_is_history():
    email = event(subject="FW: Order", text=f"FYI\n\n{OUTLOOK}\nMake it 120\n\n{OUTLOOK}\nSend 30")
    assert "Make it 120" in email.new_text
    assert "Send 30" not in email.new_text


@pytest.mark.parametrize(
    "text",
    [
        "Please ship.\nFrom: Osaka\nTo: Tokyo\nDate: 3 May\nSend 30",
        f"{OUTLOOK}\nSend 30",
        "Hello\nOn Monday you wrote:\nit is in stock.\nSend 30",
        "Hello\n-----\nSend 30",
        "Hello\n2027年5月3日 10:00 までに <至急>:\nSend 30",
    ],
)
def test_text_that_only_resembles_history_is_new(text):
    assert event(subject="Order", text=text).new_text == text
