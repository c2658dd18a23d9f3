"""The page, in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import colour_sense, videos
from tests.helpers.serving import encoded, served

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_DROP = """async ([name, type, data]) => {
  const dataTransfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
  dataTransfer.items.add(new File([bytes], name, { type }));
  const drop = new DragEvent("drop", { dataTransfer, bubbles: true });
  document.getElementById("drop").dispatchEvent(drop);
}"""
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=120_000)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "request",
            lambda r: "//127.0.0.1:" in r.url or r.url[:5] == "data:" or faults.append(r.url),
        )
        yield page
        assert faults == []


def ask(page, question, **settings):
    page.evaluate("document.querySelector('form details').open = true")
    for name, value in settings.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name == "task" else field.fill)(value)
    page.get_by_label("Question").fill(question)
    page.get_by_label("Question").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("calls")


def test_evidence_seeks_the_video_and_text_stays_text(
    page, profile, index_keys, tmp_path, monkeypatch
):
    frames = videos.scenes(("grey", 58), ("green", 6), ("blue", 10))
    story = videos.write(tmp_path / "a.webm", frames, "libvpx-vp9")
    colour_sense.teach_retrieval(monkeypatch)
    with served(profile(**index_keys), api_key="open") as server:
        colour_sense.Oracle(monkeypatch).replies["Frame from"] = MARKUP
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("open")
        page.evaluate(_DROP, [f"{MARKUP}.webm", "video/webm", encoded(story)])
        expect(page.locator("#files")).to_contain_text(f"{MARKUP}.webm ready")

        ask(page, "What is in the green scene?")
        expect(page.locator("#answer")).to_have_text(MARKUP)
        assert page.locator("img").count() == 0
        page.get_by_role("button", name="00:58").click()
        played = page.evaluate("document.querySelector('video').played.length || 0")
        seconds = page.evaluate("document.querySelector('video').currentTime")
        assert 58 <= seconds <= (74 if played else 59)

        page.reload()
        page.get_by_label("API key").fill("open")
        page.get_by_label("API key").blur()
        page.get_by_text("Earlier uploads").click()
        page.get_by_role("button", name="Use").click()
        ask(page, "What is in the green scene?")
        page.get_by_role("button", name="00:58").click()
        expect(page.locator("video")).to_have_js_property("paused", False)
        assert page.locator("video").evaluate("(video) => video.currentTime") >= 58

        with page.expect_response(lambda response: response.request.method == "DELETE"):
            page.get_by_role("button", name="Remove").click()
        assert server.client.files.list().data == []


def test_the_search_grows_and_what_is_made_plays(page, profile, generator_keys, index_keys, photos):
    with served(profile(**generator_keys | index_keys)) as server:
        page.goto(server.url)
        page.locator("#picker").set_input_files(
            {"name": "a.txt", "mimeType": "text/plain", "buffer": b"hi"}
        )
        expect(page.get_by_role("alert")).to_contain_text("cannot read 'a.txt'")
        held = []
        page.route("**/v1/files", lambda route: held.append(route))
        page.locator("#picker").set_input_files(photos[0])
        page.get_by_label("Question").fill("Before the upload ends")
        page.get_by_role("button", name="Ask").click()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Ask")).to_be_enabled()
        held.pop().continue_()
        ask(page, "What is it?", threshold="1", depth="2", beam="1")
        assert page.locator("#steps li li .node").count() == 2

        for task, tag, size in (
            ("image", "img", "naturalWidth"),
            ("video", "video", "duration"),
            ("audio", "audio", "duration"),
        ):
            ask(page, "a fox", task=task, depth="0")
            expect(page.locator(f"#artifacts {tag}")).not_to_have_js_property(size, 0)
            assert (
                page.locator(f"#artifacts {tag}").evaluate(
                    f"async (e) => (await (e.decode?.() ?? e.play()), e.{size})"
                )
                > 0
            )
