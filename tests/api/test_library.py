import asyncio
import json
from dataclasses import asdict

import pytest
from PIL import Image

import magus
from tests.helpers import videos


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "talks").mkdir()
    videos.write(folder / "a.mp4", videos.scenes(("red", 2), ("blue", 2)))
    (folder / "a.srt").write_text(videos.srt((1, 3, "Taxes will fall.")))
    return folder


@pytest.fixture
def own(profile, index_keys):
    return profile(**index_keys, long_video__precision="fp32")


def test_the_methods_and_their_twins_give_what_the_commands_do(own, folder, run_magus, tmp_path):
    def printed(*arguments):
        return json.loads(run_magus(*arguments, "--json", "--profile", own)[1])

    async def twins():
        return await asyncio.gather(
            m.index_async(folder),
            m.find_async("taxes", [folder]),
            m.transcript_async(video),
            m.chapters_async(video),
        )

    video = folder / "a.mp4"
    with magus.Magus(own) as m:
        found = [m.index(folder), m.find("taxes", folder), m.transcript(video), m.chapters(video)]
        assert asyncio.run(twins()) == found
        (indexed,), hits, cues, chapters = found
        assert (indexed.file, indexed.cues) == (str(video), 1)
        assert (hits[0].source, hits[0].text) == ("said", "Taxes will fall.")
        assert list(map(asdict, hits)) == printed("find", "taxes", folder)
        assert cues == m.transcript((folder / "a.srt").read_bytes()) == [(1, 3, "Taxes will fall.")]
        assert list(map(asdict, chapters)) == printed("chapters", video)

        example = Image.fromarray(videos.picture("blue"))
        example.save(path := tmp_path / "example.png")
        (hit,) = m.find(None, folder, like=example, top=1, clips=tmp_path / "clips")
        assert hit.score == m.find(None, folder, like=path, top=1)[0].score
        assert magus.open_media(hit.clip).kind == "video"


def test_a_bad_file_is_a_warning_unless_none_is_good(own, folder):
    with magus.Magus(own) as m:
        with pytest.warns(magus.MagusWarning, match="'gone.mp4': No such file") as caught:
            assert m.find("taxes", ["gone.mp4", folder], sources=["said"])
        assert caught[0].filename == __file__
        with pytest.raises(magus.MediaError, match="No such file"):
            m.index("gone.mp4")
        with pytest.raises(magus.InputError, match="did you mean 'language'"):
            m.transcript(folder / "a.mp4", langauge="de")
        with pytest.raises(magus.InputError, match="a path cannot be bytes"):
            m.index(b"\0")
    with pytest.raises(magus.MagusError, match="closed"):
        m.find("taxes", folder)
