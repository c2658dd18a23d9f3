"""The page, in a real Chromium, at the widths of a desktop and a phone."""

import asyncio
import os
import re
import shutil
import threading
from functools import cache

import pytest
from playwright.sync_api import expect, sync_playwright

from magus.pipeline.perception import UNHEARD
from magus.pipeline.request import AskRequest
from magus_runtime.auxiliary.embedding import Embedder
from tests.helpers import colour_sense
from tests.helpers.serving import encoded, held_at, indexed, served

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
}
_GIVE = """([how, name, data]) => {
  const given = new DataTransfer();
  given.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
  const drop = new DragEvent("drop", { dataTransfer: given });
  document.dispatchEvent(how === "drop" ? drop : new ClipboardEvent(how, { clipboardData: given }));
}"""
MARKUP = '<img src="x" onerror=alert(1)>'
GREEN = "What is in the green scene?"

expect.set_options(timeout=60_000)
at_both_widths = pytest.mark.parametrize("page", _SCREENS, indirect=True)


@pytest.fixture(scope="module")
def tabs():
    """One for each screen, since a new one takes a second."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)

        @cache
        def tab(screen):
            page = browser.new_context(**_SCREENS[screen], reduced_motion="reduce").new_page()
            page.set_default_timeout(60_000)
            faults = []
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
            page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
            return page, faults

        yield tab


@pytest.fixture
def page(tabs, request):
    """No script may fail or break the policy, and no other host may be called."""
    page, faults = tabs(screen := getattr(request, "param", "desktop"))
    faults.clear()
    yield page
    width_px = page.evaluate("document.documentElement.scrollWidth")
    page.unroute_all()
    page.evaluate("onpagehide = () => (localStorage.clear(), sessionStorage.clear()), null")
    assert (faults, width_px) == ([], _SCREENS[screen]["viewport"]["width"])


@pytest.fixture
def server(library_server, page):
    page.goto(library_server.url)
    return library_server


@pytest.fixture
def asked(server, monkeypatch):
    """The questions that reach the worker."""
    requests, run = [], server.gateway.backend.run

    def note(request, *rest):
        requests.extend([request] * isinstance(request, AskRequest))
        return run(request, *rest)

    monkeypatch.setattr(server.gateway.backend, "run", note)
    return requests


def button(page, name):
    return page.get_by_role("button", name=name, exact=isinstance(name, str))


def pick(page, *paths):
    with page.expect_file_chooser() as chooser:
        button(page, re.compile("^(Attach|Upload)$")).click()
    chooser.value.set_files(paths)


def send(page, question, **options):
    if options:
        button(page, "Options").click()
    for name, value in options.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "task" else field.fill)(value)
    page.get_by_label("Question", exact=True).fill(question)
    page.keyboard.press("Enter")


def ask(page, question, **options):
    """Gives its turn, once that has ended."""
    turn = page.locator(".turn").nth(page.locator(".turn").count())
    send(page, question, **options)
    expect(button(turn, "Edit the question")).to_be_visible()
    return turn


def go_to(page, name):
    if button(page, "Menu").is_visible():
        button(page, "Menu").click()
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def expect_drawn(pictures, count):
    expect(pictures).to_have_count(count)
    for picture in pictures.all():
        expect(picture).not_to_have_js_property("naturalWidth", 0)


@at_both_widths
def test_a_conversation_goes_on_across_a_reload(page, server, asked, photos):
    pick(page, photos[0])
    first = ask(page, "What is it?", depth="0").locator(".answer").text_content()
    page.get_by_label("Question", exact=True).fill("A draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text(first)
    expect(page.get_by_label("Question", exact=True)).to_have_value("A draft")
    ask(page, "And why?", depth="0")
    question, answer = asked[-1].history
    assert (question.text, question.parts[0], asked[-1].media) == (
        "What is it?",
        *asked[0].media,
        [],
    )
    assert answer.text.strip()

    go_to(page, "New chat")
    expect(page.locator(".turn")).to_have_count(0)
    ask(page, "Hello", depth="0")
    assert asked[-1].history == []
    go_to(page, "What is it?")
    expect(page.locator(".turn")).to_have_count(2)
    button(page, "Edit the question").click()
    expect(page.locator(".turn")).to_have_count(1)
    expect(page.get_by_label("Question", exact=True)).to_have_value("And why?")


@at_both_widths
def test_an_answer_streams_as_markdown_and_can_be_stopped_and_copied(page, server, monkeypatch):
    stopped = threading.Event()
    text = f"**Bold** {MARKUP} ![far](https://example.org/a.png) [x](javascript:f())\n\n- one\n"

    async def write_and_stall(request, listener, affinity):
        try:
            for token in re.findall(r"\S+\s*", text):
                listener("token", {"text": token})
            await asyncio.Event().wait()
        finally:
            stopped.set()

    with monkeypatch.context() as patch:
        patch.setattr(server.gateway.backend, "run", write_and_stall)
        send(page, MARKUP)
        expect(page.locator(".answer li")).to_have_text("one")
        expect(page.locator(".answer strong")).to_have_text("Bold")
        expect(page.locator(".answer")).to_contain_text(MARKUP)
        expect(page.locator(".answer a")).to_have_text(["far"])
        expect(page.locator(".turn img, #chats img")).to_have_count(0)
        button(page, "Stop").click()
        assert stopped.wait(30)
    expect(page.locator(".turn footer")).to_contain_text("Stopped")
    page.context.grant_permissions(["clipboard-read"])
    button(page, "Copy the answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == text

    button(page, "Try again").click()
    expect(page.locator(".turn footer")).to_contain_text("confident")
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


@at_both_widths
def test_files_come_in_three_ways_and_the_cross_only_detaches(page, server, shelf):
    page.evaluate(_GIVE, ["drop", f"{MARKUP}.avi", encoded(shelf / "old.avi")])
    page.evaluate(_GIVE, ["paste", "phone.heic", encoded(shelf / "phone.heic")])
    pick(page, shelf / "manual.pdf")
    expect(page.locator("#attachments b")).to_have_text(
        [f"{MARKUP}.avi", "phone.heic", "manual.pdf"]
    )
    expect_drawn(page.locator("#attachments img"), 3)
    button(page, "Remove phone.heic").dblclick()
    expect(page.locator("#attachments b")).to_have_text([f"{MARKUP}.avi", "manual.pdf"])
    go_to(page, "Library")
    expect(page.locator("#files li")).to_have_count(3)
    assert len(server.client.files.list().data) == 3


@at_both_widths
def test_evidence_and_the_transcript_seek_the_player(page, server, shelf, monkeypatch):
    colour_sense.Oracle(monkeypatch)
    pick(page, shelf / "story.webm")
    turn = ask(page, GREEN)
    expect(turn.locator(".answer")).to_have_text("green.")
    button(turn, re.compile("^0:58.1:04")).click()
    expect(page.locator("video")).to_have_js_property("paused", False)
    assert page.locator("video").evaluate("(video) => (video.pause(), video.currentTime)") >= 58
    expect_drawn(page.get_by_role("list", name="Ranges").locator("img"), 1)
    track, mark = (page.locator(name).bounding_box() for name in (".track", ".range"))
    assert (mark["x"] - track["x"]) / track["width"] == pytest.approx(58 / 74, abs=0.01)

    lines = page.get_by_role("region", name="Transcript").get_by_role("button")
    expect(lines).to_have_count(3)
    page.get_by_label("Search the transcript").fill("friday (A.K")
    expect(lines.locator("mark")).to_have_text(["(a.k", "Friday"])
    expect(lines).to_have_count(1)
    page.get_by_label("Search the transcript").fill("")
    for key in "Tab", "ArrowDown", "ArrowDown", "Enter":
        page.keyboard.press(key)
    expect(lines.last).to_have_attribute("aria-current", "true")
    assert page.locator("video").evaluate("(video) => (video.pause(), video.currentTime)") >= 66
    page.get_by_role("slider").press("Home")
    expect(page.locator("video")).to_have_js_property("currentTime", 0)
    page.keyboard.press("Escape")
    expect(page.locator("video")).to_have_count(0)


@at_both_widths
def test_the_library_finds_and_shows_the_place(page, server, shelf):
    go_to(page, "Library")
    pick(page, shelf / "manual.pdf", shelf / "old.avi", shelf / "memo.mka")
    for facts in "20 pages", "0:04", "0:10":
        expect(page.locator("#files")).to_contain_text(facts)

    def open_hit(query, name):
        page.get_by_label("Search the library").fill(query)
        page.keyboard.press("Enter")
        button(page, re.compile(name)).click()

    open_hit("valve", "^Page 15 Document The valve opens")
    expect_drawn(page.get_by_alt_text("Page 15"), 1)
    sheet, box = (page.locator(f".sheet {name}").bounding_box() for name in ("img", ".box"))
    place = [(box[at] - sheet[at]) / sheet[by] for at, by in (("x", "width"), ("y", "height"))]
    assert place == pytest.approx([60 / 600, 90 / 800], abs=0.02)
    button(page, "Next page").click()
    expect_drawn(page.get_by_alt_text("Page 16"), 1)
    expect(page.locator(".sheet .box")).to_have_count(0)
    button(page, "Close the viewer").click()

    open_hit("yellow", "^0:02.0:04 Seen")
    expect(page.get_by_role("dialog")).to_contain_text("cannot play this file, so these are stills")
    expect_drawn(page.get_by_alt_text("The frame at 0:02"), 1)
    button(page, "Close the viewer").click()

    open_hit("milk", "^0:01.0:02 Said Buy oat milk")
    expect(page.get_by_role("region", name="Transcript")).to_contain_text("Buy oat milk.")
    button(page, "Close the viewer").click()
    page.locator("#hits").get_by_label("Ask about memo.mka").click()
    expect(page.locator("#attachments b")).to_have_text(["memo.mka"])


def test_a_new_file_has_no_old_answer_beside_it(page, server, shelf, asked):
    pick(page, shelf / "manual.pdf")
    first = ask(page, "When does the valve open?")
    expect_drawn(page.get_by_alt_text("Page 15"), 1)
    pick(page, shelf / "phone.heic")
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator("#attachments b")).to_have_text(["phone.heic"])
    second = ask(page, "What is this?", depth="0")
    expect(first.locator(".chip b")).to_have_text(["manual.pdf"])
    expect(second.locator(".chip b")).to_have_text(["phone.heic"])
    assert [len(request.media) for request in asked] == [1, 1]


@at_both_widths
def test_choices_have_a_control_and_the_tree_a_winner(page, server, photos, asked):
    pick(page, photos[0])
    button(page, "Choices").click()
    page.keyboard.type("a *cat*\n")
    send(page, "Which is it?")
    expect(page.get_by_role("alert")).to_contain_text("at least two choices")
    page.get_by_label("Choice B").fill("a dog")
    button(page, "Add a choice").click()
    page.keyboard.type("a fox")
    turn = ask(page, "Which is it?", threshold="1")
    assert asked[0].choices == ["a *cat*", "a dog", "a fox"]
    answer = turn.locator(".answer").text_content()
    expect(turn.locator(".picked")).to_have_text(answer)
    expect(turn.locator(".node").first).to_be_hidden()
    turn.get_by_text(re.compile("^Search ·")).click()
    expect(turn.locator(".node", has_text="Chosen")).to_contain_text(answer)
    expect(turn.locator(".winner")).to_be_visible()


@at_both_widths
def test_a_double_click_deletes_one_upload_at_most(page, server, photos):
    ids = indexed(server, *photos)
    go_to(page, "Library")
    button(page, "Delete 2.png").dblclick()
    # Its second click may have landed anywhere in the dialog.
    button(page, "Delete").dispatch_event("click", {"detail": 2})
    expect(page.get_by_role("dialog")).to_contain_text("2.png")
    assert len(server.client.files.list().data) == 3
    button(page, "Delete").dblclick()
    expect(page.locator("#files b")).to_have_text(["1.png", "0.png"])
    button(page, "Delete 1.png").dispatch_event("click", {"detail": 2})
    expect(page.locator("#confirm")).to_be_hidden()
    assert [file.id for file in server.client.files.list(order="asc")] == ids[:2]


def test_each_refused_file_is_reported_and_holds_the_question(
    page, server, photos, tmp_path, asked
):
    (tmp_path / "half.png").write_bytes(photos[0].read_bytes()[:300])
    (tmp_path / "empty.mp4").touch()
    held = []
    page.route(
        "**/v1/files", lambda r: held.append(r) if r.request.method == "POST" else r.continue_()
    )
    pick(page, tmp_path / "half.png", tmp_path / "empty.mp4", photos[0])
    send(page, "Before the uploads end")
    button(page, "Stop").click()
    button(page, "Send").click()
    page.unroute_all()  # which lets them go on
    expect(page.locator("#composer-error")).to_contain_text("2 files could not be used")
    expect(page.locator(".refused .state")).to_contain_text(["The image is damaged", "It is empty"])
    assert asked == []
    for name in "half.png", "empty.mp4":
        button(page, f"Remove {name}").press("Enter")
    expect(ask(page, "What is it?", depth="0").locator(".chip b")).to_have_text(["0.png"])


def test_nothing_is_answered_about_a_file_that_is_gone(page, server, photos, asked):
    pick(page, photos[0])
    ask(page, "What is it?", depth="0")
    server.gateway.uploads.clear()
    expect(ask(page, "Its colour?").get_by_role("alert")).to_contain_text("“0.png” is no longer")
    assert len(asked) == 1
    pick(page, photos[0])
    expect(ask(page, "Its colour?")).to_contain_text("This leaves out “0.png”")
    assert len(asked[1].media) == 1


def test_progress_is_real_and_outlasts_a_failed_poll(page, server, shelf, monkeypatch):
    state = page.locator("#attachments .state")
    with held_at(monkeypatch, Embedder, "embed_frames", num_free=1):
        pick(page, shelf / "story.webm")
        expect(state).to_have_text(re.compile(r"Watching [1-9]\d?%"))
        (progress,) = server.gateway.progress.values()
        expect(state.get_by_role("progressbar")).to_have_js_property("value", progress["done"] / 74)
        page.route("**/v1/files", lambda route: route.abort(), times=1)
        expect(state).to_have_text("Reconnecting…")
    expect(state).to_contain_text("1:14")
    expect(page.get_by_role("alert")).to_have_count(0)


@at_both_widths
def test_each_answer_lands_on_the_screen(page, server, photos, monkeypatch):
    colour_sense.Oracle(monkeypatch).replies[""] = "Start.\n\n" + "More.\n\n" * 40
    for _ in range(2):
        pick(page, *photos)
        turn = ask(page, "A long question. " * 40)
        expect(turn.locator(".answer p").first).to_be_in_viewport(ratio=1)
        expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        page.locator("#scroller").hover()
        page.mouse.wheel(0, -5000)


def test_messages_are_for_the_person_at_the_page(page, server, shelf, tmp_path, caplog):
    alert = ask(page, "a fox", task="image").get_by_role("alert")
    expect(alert).to_have_text("This server cannot make pictures.")
    assert "no-painter (there is no such folder); check image.name" in caplog.text
    expect(ask(page, "Hi", task="answer")).to_contain_text("cut off at this server")
    assert "cut off by search.answer_tokens" in caplog.text
    alert = ask(page, "Hi", beam="99").get_by_role("alert")
    expect(alert).to_have_text("The search width can be at most 8 here. Change it under Options.")

    (tmp_path / "old.srt").write_bytes((shelf / "story.srt").read_bytes() + b"Caf\xe9\n")
    pick(page, tmp_path / "old.srt")
    expect(ask(page, "Hi", beam="").get_by_role("alert")).to_contain_text("under Options")
    button(page, "Options").click()
    page.get_by_label("encoding").fill("windows-1252")
    button(page, "Try again").click()
    expect(page.locator(".turn footer").last).to_contain_text("confident")
    page.route("**/v1/ask", lambda route: route.abort())
    expect(ask(page, "Hi").get_by_role("alert")).to_contain_text("cannot be reached")


def test_warnings_lose_what_only_an_operator_can_do(page, server):
    reword = "async (text) => (await import('/static/wording.js')).reworded(text, () => 'a; b.pdf')"
    for warning, wanted in [
        (
            "the video was skipped: cannot make the video: x is gated",
            "This server cannot make videos.",
        ),
        (f"a: speech {UNHEARD}: cannot load x", "This server cannot transcribe speech."),
        ("a part was read; for more, raise model.media_tokens", "A part was read."),
        (
            f"file-{'a' * 32}: page 2 was not seen; name it, or raise reading.pages",
            "“a; b.pdf”: page 2 was not seen. Name it.",
        ),
    ]:
        assert page.evaluate(reword, warning) == wanted


def test_the_key_is_remembered_and_what_is_made_plays(
    page, profile, generator_keys, index_keys, shelf
):
    with served(profile(**generator_keys | index_keys), api_key="open") as server:
        indexed(server, shelf / "story.webm")
        page.goto(server.url)
        for key, said in ("shut", "Ask whoever"), ("open", "not accepted"):
            expect(page.get_by_role("dialog")).to_contain_text(said)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(button(page, "Forget the API key")).to_be_visible()
        pick(page, shelf / "phone.heic")
        ask(page, "What is it?", threshold="1", depth="2", beam="1")
        expect(page.locator("li li .node")).to_have_count(2)
        page.reload()
        go_to(page, "New chat")

        for task, tag in ("image", "img"), ("video", "video"), ("audio", "audio"):
            made = ask(page, "a fox", task=task, depth="0").locator(f"figure {tag}")
            size = "async (e) => (await (e.decode?.() ?? e.play()), e.naturalWidth ?? e.duration)"
            assert made.evaluate(size) > 0
        go_to(page, "Library")
        button(page, re.compile("^story.webm")).click()
        button(page, re.compile("harbour")).click()
        expect(page.locator("#viewer video")).to_have_js_property("paused", False)
        button(page, "Forget the API key").click()
        expect(page.get_by_label("API key")).to_be_visible()
