import asyncio
import base64
import io
import itertools
import os
import threading
import unicodedata
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.concurrency import check_cancelled
from tests.helpers import videos


def pictures_in(reply):
    assert not reply.is_error, reply.content
    blocks = [block for block in reply.content if block.type == "image"]
    return [Image.open(io.BytesIO(base64.b64decode(block.data))) for block in blocks]


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_find_lists_the_media_in_pages_without_a_model(assistant, folder, photos):
    (folder / "todo.txt").write_text("Not media.")
    (folder / "broken.mp4").write_text("Not a video.")
    for name in [".hidden.png", *(f"z{number:03}.png" for number in range(110))]:
        (folder / name).write_bytes(photos[0].read_bytes())
    first = assistant.gets("find")
    second = assistant.gets("find", offset=first["next_offset"])
    listed = [(each["file"], each["kind"]) for each in first["files"] + second["files"]]
    assert listed == [
        (f"{folder}/notes/manual.pdf", "document"),
        (f"{folder}/talk.mp4", "video"),
        (f"{folder}/talk.srt", "subtitles"),
        *((f"{folder}/z{number:03}.png", "image") for number in range(110)),
    ]
    assert "next_offset" not in second
    assert "broken.mp4" in first["warnings"][0]
    assert len(assistant.gets("find", media=["notes", "notes/manual.pdf"])["files"]) == 1
    assert assistant.tools._opened is None


def test_find_says_where_and_how_and_reports_its_progress(assistant, folder):
    best = assistant.gets("find", query="blue")["hits"][0]
    assert (best["file"], best["source"], best["is_match"]) == (f"{folder}/talk.mp4", "seen", True)
    assert (best["start_s"], best["end_s"]) == pytest.approx((4, 8), abs=1)
    done = [progress for progress, *_ in assistant.progress]
    assert done == sorted(set(done))
    assert any("talk.mp4" in message for *_, message in assistant.progress)

    (said,) = assistant.gets("find", query="otters")["hits"]
    assert (said["source"], said["start_s"], said["text"]) == ("said", 5, "Mind the otters.")
    Image.fromarray(videos.picture("red")).save(folder / "example.png")
    like = assistant.gets("find", like="example.png")
    assert [hit["start_s"] for hit in like["hits"] if "talk" in hit["file"]] == [0]
    assert like["warnings"] == []  # the document and the subtitles were not asked for
    assert "no video or picture" in assistant.error("find", like="example.png", media="notes")


def test_ask_cites_its_evidence_and_writes_nothing(assistant_of, folder, monkeypatch, tmp_path):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    assistant, before = assistant_of(folder, task="image"), state_of(folder)
    reply = assistant.gets("ask", question="Draw it", media="talk.mp4", choices=["red", "blue"])
    assert reply["answer"] in ("red", "blue")
    assert {each["file"] for each in reply["evidence"]} == {f"{folder}/talk.mp4"}
    assert any("Indexing" in message for *_, message in assistant.progress)
    assert "no file was read" in assistant.gets("ask", question="Why?", media=[])["warnings"][0]
    assert (state_of(folder), os.listdir(here)) == (before, [])  # noqa: PTH208


def test_a_long_transcript_comes_whole_in_bounded_pages(assistant, folder):
    cues = [(n // 3, n // 3 + 9, f"Zeile {n}: {'ü' * 40}") for n in range(600)]  # they overlap
    (folder / "long.srt").write_text(videos.srt(*cues, (900, 901, "long " * 12_000 + "end")))
    texts, offset = [], 0
    while offset is not None:
        reply = assistant.call("transcript", file="long.srt", offset=offset)
        assert len(reply.content[0].text.encode()) < 30_000
        texts += [cue["text"] for cue in reply.structured_content["cues"]]
        offset = reply.structured_content.get("next_offset")
    assert texts[:600] == [text for *_, text in cues]
    assert "".join(texts[600:]) == "long " * 12_000 + "end"


def test_a_transcript_has_its_range_and_follows_the_file(assistant, folder):
    late = assistant.gets("transcript", file="talk.mp4", start_s=3, end_s=6)
    assert late["cues"] == [{"start_s": 5, "end_s": 7, "text": "Mind the otters."}]
    (folder / "talk.srt").write_text(videos.srt((1, 2, "Corrected.")))
    assert assistant.gets("transcript", file="talk.mp4")["cues"][0]["text"] == "Corrected."


def test_frames_show_the_times_in_their_order(assistant):
    def colours(**arguments):
        reply = assistant.call("frames", file="talk.mp4", **arguments)
        return [videos.colour_of(np.asarray(picture)) for picture in pictures_in(reply)]

    assert colours(times_s=[6, 1, 8]) == ["blue", "red", "blue"]
    assert colours(times_s=5.5) == ["blue"]
    assert colours() == ["red", "red", "blue", "blue"]


def test_pictures_share_one_area(assistant, folder):
    Image.new("RGB", (4000, 1000)).save(folder / "wide.png")
    assert [p.size for p in pictures_in(assistant.call("frames", file="wide.png"))] == [(1536, 384)]
    reply = assistant.call("frames", file="notes/manual.pdf", pages=[3, 1, 2, 2])
    assert reply.content[0].text == "page 3 of 3"
    assert [max(picture.size) for picture in pictures_in(reply)] == [768] * 4


def test_a_file_is_found_as_it_was_listed_or_typed(assistant_of, folder, photos, tmp_path):
    (other := tmp_path / "other").mkdir()
    (link := tmp_path / "link").symlink_to(other)
    names = [os.fsdecode(b"f\xeate.png"), unicodedata.normalize("NFD", "café 1.png"), "talk.mp4"]
    for name in names:
        (other / name).write_bytes(photos[0].read_bytes())
    assistant = assistant_of(folder, link)
    listed = [each["file"] for each in assistant.gets("find", media=[link])["files"]]
    assert len(listed) == 3
    for name in [*listed, "café 1.png", "link/talk.mp4", (other / names[1]).as_uri()]:
        assert len(pictures_in(assistant.call("frames", file=name))) == 1
    assert f"it may be {folder}/talk.mp4 or" in assistant.error("frames", file="talk.mp4")


def test_bad_calls_are_tool_errors_that_name_the_cause(assistant_of, folder):
    assistant = assistant_of(folder, serve__max_text_chars=50, max_files=2)
    talk, pdf = {"file": "talk.mp4"}, {"file": "notes/manual.pdf"}
    for tool, arguments, cause in [
        ("frames", {"file": "gone.mp4"}, "no such file"),
        ("frames", {"file": "a\0b"}, "no file can have that name"),
        ("frames", {"file": "notes"}, "it is a folder"),
        ("frames", {"file": "talk.srt"}, "has no pictures"),
        ("frames", talk | {"times_s": [60]}, "ends at 8.0 s"),
        ("frames", talk | {"times_s": [-1]}, "greater than or equal to 0"),
        ("frames", talk | {"times_s": [1] * 10}, "at most 9"),
        ("frames", talk | {"times_s": ["1:05"]}, "times_s cannot be '1:05'"),
        ("frames", {}, "file is missing"),
        ("listen", {}, "Unknown tool"),
        ("frames", talk | {"time": 3}, "did you mean 'times_s'"),
        ("frames", talk | {"pages": [1]}, "only a document"),
        ("frames", pdf | {"pages": [4]}, "no page 4"),
        ("frames", pdf | {"times_s": [0]}, "only a video"),
        ("transcript", pdf, "its kind is document"),
        ("transcript", talk | {"start_s": 5, "end_s": 0}, "must be after"),
        ("transcript", talk | {"language": "Elvish"}, "Elvish"),
        ("find", {"query": "x" * 51}, "serve.max_text_chars"),
        ("find", {"query": "red", "offset": 5}, "only a listing"),
        ("ask", {"question": "Why?", "media": ["talk.mp4"] * 3}, "runtime.max_files"),
        ("ask", {"question": " ", "media": ["talk.mp4"]}, "empty"),
    ]:
        assert cause in assistant.error(tool, **arguments), (tool, arguments)


def test_a_crash_is_a_tool_error_with_its_detail_in_the_log(assistant, monkeypatch, caplog):
    faults = [KeyError("detail"), MemoryError()]
    monkeypatch.setattr("magus.mcp.tools.pictures_of", Mock(side_effect=faults))
    text = assistant.error("frames", file="talk.mp4")
    assert text == "magus failed with KeyError; its log has the detail"
    assert "KeyError: 'detail'" in caplog.text
    assert "out of memory" in assistant.error("frames", file="talk.mp4")


def test_calls_past_the_queue_are_refused(assistant_of, folder, monkeypatch):
    assistant = assistant_of(folder, serve__max_running=1, serve__max_queued=1)
    may_end = threading.Event()
    monkeypatch.setattr("magus.mcp.tools.pictures_of", lambda *_: may_end.wait(30) and [])

    async def run():
        async with assistant.connected() as client:
            calls = (client.call_tool("frames", {"file": "talk.mp4"}) for _ in range(3))
            first, *others = asyncio.as_completed(list(calls))
            assert "the queue is full" in (await first).content[0].text
            may_end.set()
            assert [(await reply).is_error for reply in others] == [False, False]

    asyncio.run(run())
    assert not assistant.call("frames", file="talk.mp4").is_error


@pytest.mark.parametrize(
    ("tool", "arguments"), [("find", {"query": "red"}), ("ask", {"question": "Is it red?"})]
)
def test_a_slow_call_keeps_reporting_and_stops_when_cancelled(
    assistant, monkeypatch, tool, arguments
):
    monkeypatch.setattr("magus.mcp.progress._HEARTBEAT_S", 0.01)
    started, stopped, reported = threading.Event(), threading.Event(), []

    def stuck(*_):
        started.set()
        try:
            for _ in range(6000):
                check_cancelled()
                stopped.wait(0.01)
        except asyncio.CancelledError:
            stopped.set()
            raise

    async def run():
        heard_thrice = asyncio.Event()

        async def note(progress, *_):
            reported.extend([progress] * started.is_set())
            if len(reported) == 3:
                heard_thrice.set()

        async with assistant.connected() as client, asyncio.timeout(120):
            given = arguments | {"media": ["talk.mp4"]}
            call = asyncio.create_task(client.call_tool(tool, given, progress_callback=note))
            await heard_thrice.wait()
            assert not (await client.call_tool("frames", {"file": "talk.mp4"})).is_error
            call.cancel()
            assert await asyncio.to_thread(stopped.wait, 30)

    with monkeypatch.context() as patch:
        patch.setattr(Embedder, "embed_frames", stuck)
        asyncio.run(run())
    assert all(before < after for before, after in itertools.pairwise(reported))
    assert assistant.gets("find", query="red", media=["talk.mp4"])["hits"][0]["start_s"] == 0
