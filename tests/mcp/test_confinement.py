"""Nothing outside the folders is read, and no reply tells what is there."""

import os
import shutil

import pytest

from tests.helpers import videos

CALLS = [
    lambda name: ("ask", {"question": "What is it?", "media": [name]}),
    lambda name: ("find", {"media": [name]}),
    lambda name: ("find", {"query": "green", "media": [name]}),
    lambda name: ("find", {"like": name}),
    lambda name: ("transcript", {"file": name}),
    lambda name: ("frames", {"file": name}),
]


@pytest.fixture
def private(folder):
    """Its name starts as the served one's does."""
    (private := folder.with_name("served-not")).mkdir()
    videos.write(private / "secret.mp4", videos.scenes(("green", 5)))
    (private / "secret.srt").write_text(videos.srt((1, 2, "The password is swordfish.")))
    return private


def test_a_refusal_is_the_same_whether_or_not_the_file_exists(
    assistant, folder, private, monkeypatch
):
    monkeypatch.setenv("HOME", str(private))
    monkeypatch.chdir(private)
    (folder / "link.mp4").symlink_to(private / "secret.mp4")
    (folder / "door").symlink_to(private)
    (folder / "loop").symlink_to("loop")
    (folder / "knot.mp4").symlink_to("loop/../link.mp4")  # realpath gives up at the loop
    (private / "back.mp4").symlink_to(folder / "talk.mp4")
    outside = [f"{private}/secret.mp4", "../served-not/secret.mp4", "~/secret.mp4", str(private)]
    outside += [f"{folder}/notes/../../served-not/secret.mp4", f"file://{private}/secret.mp4"]
    outside += ["link.mp4", "door/secret.mp4", "door", "door/back.mp4", f"{private}/back.mp4"]
    others = ["secret.mp4", "knot.mp4", "door/../served-not/secret.mp4", "concat:secret.mp4"]

    def refusals():
        calls = [call(name) for name in outside + others for call in CALLS]
        return [assistant.error(tool, **arguments) for tool, arguments in calls]

    with_it = refusals()
    assert all("outside the folders" in text for text in with_it[: len(outside) * len(CALLS)])
    shutil.rmtree(private)
    assert refusals() == with_it
    assert "it is a URL" in assistant.error("frames", file="rtsp://camera.invalid/stream")


def test_links_are_not_searched_even_if_their_targets_have_indexes(assistant_of, folder, private):
    assert assistant_of(private).gets("find", query="green")["hits"][0]["is_match"]
    (folder / "link.mp4").symlink_to(private / "secret.mp4")
    (folder / "door").symlink_to(private)
    (folder / "again.mp4").symlink_to("talk.mp4")
    assistant = assistant_of(folder)
    names = [os.path.relpath(each["file"], folder) for each in assistant.gets("find")["files"]]
    assert names == ["again.mp4", "notes/manual.pdf", "talk.mp4", "talk.srt"]
    for query in "green", "password":
        found = assistant.gets("find", query=query, top=30)
        assert not any(hit["is_match"] for hit in found["hits"])
        assert "link.mp4" not in str(found)


def test_subtitles_that_link_out_are_passed_over(assistant_of, folder, private):
    (folder / "talk.srt").unlink()
    (folder / "talk.srt").symlink_to(private / "secret.srt")
    with_both = assistant_of(folder, private)  # which leaves all that it can in the cache
    assert "swordfish" in str(with_both.gets("transcript", file="talk.mp4"))
    assert "swordfish" in str(with_both.gets("find", query="password", media="talk.mp4"))

    assistant = assistant_of(folder)
    transcript = assistant.gets("transcript", file="talk.mp4")
    assert transcript["cues"] == []
    assert "outside the folders" in transcript["warnings"][0]
    assert "swordfish" not in str(assistant.gets("find", query="password"))
    answer = assistant.gets("ask", question="What is said about the password?", media="talk.mp4")
    assert "swordfish" not in str(answer)
    assert transcript["warnings"][0] in answer["warnings"]


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile link.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{}/secret.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlists_are_not_followed(assistant, folder, private, text):
    (folder / "link.mp4").symlink_to(private / "secret.mp4")
    for name in "list.mp4", "list.m3u8":
        (folder / name).write_text(text.format(private))
        assert "it is not an image" in assistant.error("frames", file=name)
