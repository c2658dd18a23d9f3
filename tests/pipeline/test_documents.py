"""PDF and TIFF: reading them, and finding the pages for a question."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, TiffImagePlugin

from magus import InputError, Magus, MediaError, open_media
from magus.pipeline.request import AskRequest
from magus_runtime.auxiliary import ocr
from magus_runtime.media import files
from magus_runtime.media.pdf import Pdf
from tests.helpers import printed

VALVE = ["Servicing the pump", "The relief valve opens at 7.5 bar"]


@pytest.mark.parametrize("keys", ["", "/Rotate 90", "/Rotate 180", "/CropBox[30 400 500 780]"])
def test_a_text_layers_boxes_lie_on_the_ink(tmp_path, keys):
    document = open_media(
        printed.pdf(tmp_path / "a", [["The relief valve opens at 7.5 bar"]], keys)
    )
    ((text, box),), picture = document.text_layer(1), document.page(1)
    ink = Image.fromarray(255 - picture.pixels()).getbbox()
    assert (document.kind, document.num_pages, text) == ("document", 1, VALVE[1])
    assert box == pytest.approx(np.array(ink) / ((picture.width, picture.height) * 2), abs=0.015)


def test_what_is_filled_into_a_form_is_part_of_the_text(tmp_path):
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(n)/V(Okonkwo)/F 4/DA(/F 12 Tf 0 g)"
    field += "/Rect[250 696 400 712]>>"
    form = "/AcroForm<</Fields[]/NeedAppearances true/DR<</Font<</F 3 0 R>>>>>>"
    lines = ["Surname of the applicant:", "Sign below in black ink"]
    path = printed.pdf(tmp_path / "a", [lines], f"/Annots[{field}]", registry=form)
    assert open_media(path).text_layer(1)[0].text == "Surname of the applicant: Okonkwo"


def test_pdfs_are_read_from_many_threads(tmp_path):
    document = open_media(printed.pdf(tmp_path / "a", pages := printed.manual(40)))
    with ThreadPoolExecutor(8) as threads:
        layers = list(threads.map(document.text_layer, range(1, 41)))
    assert [[line.text for line in layer] for layer in layers] == pages


def test_a_tiffs_preview_is_no_page_and_a_faxs_rows_are_doubled(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "photo", True) as file:
        for side_px, subfile_type in ((64, 0), (8, 1)):
            Image.new("RGB", (side_px, side_px)).save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    assert open_media(tmp_path / "photo").width == 64
    sheet = Image.new("1", (200, 100))
    sheet.save(tmp_path / "fax.tif", save_all=True, append_images=[sheet], dpi=(200, 100))
    assert open_media(tmp_path / "fax.tif").page(2).height == 200
    with pytest.raises(InputError, match="no page 3"):
        open_media(tmp_path / "fax.tif").page(3)


def test_bad_documents_are_refused_with_their_cause(tmp_path, monkeypatch):
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>/ID[(a)(a)]"
    whole = printed.pdf(tmp_path / "whole", printed.manual(3))
    (tmp_path / "torn").write_bytes(whole.read_bytes()[:300])
    tiff = printed.scan(tmp_path / "scan.tif", [[], [], []])
    (tmp_path / "torn.tif").write_bytes(tiff.read_bytes()[:5_000_000])
    causes = {
        printed.pdf(tmp_path / "locked", [VALVE], trailer=lock): "encrypted",
        tmp_path / "torn": "PDF is damaged",
        tmp_path / "torn.tif": "damaged",
        whole: "more than 2,000 pages",
        tiff: "more than 2,000 pages",
    }
    monkeypatch.setattr(files, "MAX_PAGES", 2)
    for path, cause in causes.items():
        with pytest.raises(MediaError, match=cause):
            open_media(path)


@pytest.fixture
def shown(service, index_keys):
    """The text of the prompt for a question on a file, the pages that are seen, and warnings."""
    service = service(**index_keys)

    def prepare(question, path, history=()):
        job = service.prepare(AskRequest(question, service.settings({}), [path], history=history))
        seen = sorted(page.number for page in job.inputs.pages if page.media)
        return "".join(p for p in job.inputs.parts if isinstance(p, str)), seen, job.trace.warnings

    return prepare


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("When do the valves open?", [41]),
        ("What is on page 7?", [7]),
        ("Compare pages 7 and 9", [7, 9]),
        ("Who signed the last page?", [60]),
        ('valve" OR NEAR(', [41]),
    ],
)
def test_a_long_document_is_searched_for_its_pages(shown, tmp_path, question, pages):
    text, seen, warnings = shown(
        question, printed.pdf(tmp_path / "a", printed.manual(60, p41=VALVE))
    )
    assert (seen, warnings, text.count("Page "), "7.5 bar" in text) == (
        (pages, [], len(pages), pages == [41])
    )


def test_a_named_page_is_shown_whole_before_any_other(shown, tmp_path):
    pages = [
        [f"Line {row} of sheet {n} has these few words" for row in range(30)] for n in range(8)
    ]
    text, _, warnings = shown("Summarise page 3", printed.pdf(tmp_path / "a", pages))
    assert (text.count("of sheet 2"), warnings) == (30, [])
    assert "only a part" in shown("Summarise pages 1-8", tmp_path / "a")[2][0]


def test_print_in_a_figure_is_added_to_the_text_layer(shown, tmp_path):
    figure = Figure((8, 11))
    figure.text(0.1, 0.6, "\n".join(["The ticket is reproduced in the figure below."] * 12))
    figure.add_axes((0.1, 0.05, 0.8, 0.5)).imshow(printed.page(printed.BILL[:3], (600, 400)))
    figure.savefig(tmp_path / "a.pdf")
    text, _, _ = shown("What is the fare?", tmp_path / "a.pdf")
    assert (text.count("Adult fare 17.40"), text.count("is reproduced")) == (1, 12)


def test_what_is_cropped_off_a_page_is_not_read(tmp_path):
    lines = ["This line lies outside of the part that is shown"] * 14
    assert (
        open_media(printed.pdf(tmp_path / "a", [lines], "/CropBox[400 0 600 800]")).text_layer(1)
        is None
    )


def test_a_second_question_reads_no_page_again(shown, tmp_path, monkeypatch):
    shown("Anything?", path := printed.pdf(tmp_path / "a", printed.manual(60, p41=VALVE)))
    monkeypatch.setattr(Pdf, "text_layer", pytest.fail)
    assert shown("When does the valve open?", path.rename(tmp_path / "b"))[1] == [41]


def test_an_interrupted_index_goes_on(shown, tmp_path, monkeypatch):
    path, read, layer = (
        printed.pdf(tmp_path / "a", printed.manual(20, p15=VALVE)),
        [],
        Pdf.text_layer,
    )

    def failing_once(document, number):
        read.append(number)
        if read == list(range(1, 13)):
            raise KeyboardInterrupt
        return layer(document, number)

    monkeypatch.setattr(Pdf, "text_layer", failing_once)
    with pytest.raises(KeyboardInterrupt):
        shown("The valve?", path)
    assert (shown("The valve?", path)[1], read[12:]) == ([15], list(range(12, 21)))


def test_a_question_that_finds_nothing_says_how_little_was_read(shown, tmp_path):
    path = printed.pdf(tmp_path / "a", printed.manual(60))
    for question in ("Why?", "Summarise this document", "Summarise meeting 33"):
        text, _, (warning,) = shown(question, path)
        assert ("Page 1:" in text, "Page 60:" in text) == (True, True)
        assert " of its 60 pages were read" in warning
    assert "no page 99; its last is 60" in shown("What is on page 99?", path)[2][0]


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_a_short_scan_is_read_whole_and_leaves_nothing_on_disk(shown, tmp_path, name):
    path = printed.scan(tmp_path / name, printed.manual(3, p3=VALVE))
    text, seen, warnings = shown("When does the valve open?", path)
    assert (seen, warnings, text.count("Page ")) == ([3], [], 3)
    assert VALVE[1] in text
    assert not (tmp_path / "cache/indexes").exists()


def test_without_a_recogniser_a_scan_says_what_was_not_read(shown, tmp_path, monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
    _, seen, warnings = shown("The valve?", printed.scan(tmp_path / "a.tif", [VALVE] * 3))
    assert seen == [1, 2]
    assert "pip install onnxruntime" in warnings[0]
    assert "page 3 has no text and was not seen" in warnings[1]


@pytest.mark.parametrize("options", [{}, {"threshold": 0}, {"expansion": "selector", "depth": 1}])
def test_the_answer_cites_its_page(profile, index_keys, tmp_path, options):
    path = printed.pdf(tmp_path / "a.pdf", printed.manual(20, p15=VALVE))
    with Magus(profile(expansion="auto", **index_keys)) as magus:
        result = magus.ask("When does the valve open?", path, trace=tmp_path / "t.html", **options)
    assert [(each.file, each.page) for each in result.evidence] == [(str(path), 15)]
    assert "a.pdf, page 15" in (page := (tmp_path / "t.html").read_text())
    assert "<mark " in page


def test_a_model_that_cannot_see_reads_the_text(profile, tiny_qwen2, tmp_path):
    with Magus(profile(name=tiny_qwen2, expansion="auto")) as magus:
        result = magus.ask("When does the valve open?", printed.pdf(tmp_path / "a", [VALVE]))
    assert result.evidence[0].page == 1


def test_the_commands_take_documents(run_magus, profile, index_keys, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    path, given = (
        printed.pdf(folder / "a.pdf", printed.manual(20, p15=VALVE)),
        profile(**index_keys),
    )
    assert run_magus("index", folder, "--profile", given)[:2] == (0, f"{path}: 20 pages\n")
    assert " text " in run_magus("cache", "list")[1]
    assert "page 15" in run_magus("ask", "The valve?", "-i", path, "--profile", given)[2]
