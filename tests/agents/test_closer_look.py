"""The default search on a drawn ticket, with the real recogniser and a scripted reader."""

import asyncio
import re

import numpy as np
import pytest
from PIL import Image

from magus.pipeline.request import AskRequest, as_paths
from magus_runtime.auxiliary import ocr
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.client import RemoteError
from magus_runtime.llm.messages import Message
from tests.helpers import printed


class Reader:
    """Its reply depends on what it is shown. A reply's every token has the probability `sure`."""

    def __init__(self, sure=0.97, **replies):
        self.sure, self.replies, self.seen = sure, replies, []

    def _view(self, prompt):
        text = "".join(p for m in prompt.messages for p in m.parts if isinstance(p, str))
        media = prompt.media
        view = "root" if not self.seen else "zoom"
        if self.seen and len(media[0].spans) > 1:
            view = "more_tiles"
        elif self.seen and media == self.seen[0][1] and "Text in" in text:
            view = "read_text"
        self.seen.append((view, media, text))
        return self.replies.get(view, self.replies["root"])

    async def generate(self, prompt, max_tokens, *, watch, **_):
        if isinstance(reply := self._view(prompt), Exception):
            raise reply
        tokens = []
        for token in re.findall(r"\n|[^\n\w]?\w+|.", reply):
            tokens.append(token)
            if watch and watch(token):
                break
        return Generation("".join(tokens), [], [self.sure] * len(tokens), True, tokens)

    async def choose(self, prompt, options):
        if len(prompt.messages[0].parts) == 2 and "what is needed" in prompt.messages[0].parts[1]:
            belief = float(prompt.media[0].spans[0].piece.data[1].eq(0).float().mean())
        else:
            belief = self._view(prompt)
        return Choice([belief, 1 - belief], [belief, 1 - belief])

    @property
    def views(self):
        return [view for view, _, _ in self.seen]


@pytest.fixture(scope="module")
def ticket(tmp_path_factory):
    printed.page().save(path := tmp_path_factory.mktemp("ticket") / "ticket.png")
    return path


@pytest.fixture
def ask(service, ticket):
    service = service(expansion="auto", answer_tokens=256)

    def run(reader, question="What does an adult pay?", media=ticket, history=(), **options):
        job = service.prepare(
            AskRequest(question, service.settings(options), as_paths(media), history=history)
        )
        job.session.generate, job.session.choose = reader.generate, reader.choose
        return asyncio.run(job.run())

    return run


def test_a_confident_misreading_gives_way_to_what_is_printed(ask):
    reader = Reader(root="The fare is 11.90.", read_text="It is 17.40.", zoom="17.40")
    result = ask(reader)
    assert (result.text, result.warnings, result.trace.stops) == ("It is 17.40.", [], ["threshold"])
    assert sorted(reader.views) == ["read_text", "root", "zoom"]
    assert all("11.90" not in text for _, _, text in reader.seen)
    (evidence,) = result.evidence
    assert (evidence.page, evidence.why) == (1, 'reads "Adult fare 17.40"')
    assert evidence.box == pytest.approx([0.067, 0.19, 0.32, 0.22], abs=0.02)
    assert result.usage.backends["ocr"] == ocr.BACKEND


def test_agreement_raises_confidence_and_disagreement_lowers_it(ask):
    def confidence(root, zoom):
        return ask(Reader(root=root, read_text="17.40", zoom=zoom), threshold=1).confidence

    alone = ask(Reader(root="17.40"), threshold=0).confidence
    all_agree, two_agree = confidence("17.40", "17.40"), confidence("11.90", "17.40")
    assert all_agree > 0.9 > two_agree > alone > confidence("11.90", "20.65")


@pytest.mark.parametrize(
    ("question", "root", "text", "zooms"),
    [
        ("What is the adult fare?", "11.90", "17.40", False),
        ("What does an adult pay?", "17.40", "17.40", False),
        ("What is the adult fare?", "11.90", "20.65", True),
    ],
)
def test_a_crop_is_spared_where_the_text_settles_it(ask, question, root, text, zooms):
    result = ask(reader := Reader(root=root, read_text=text, zoom="17.40"), question)
    assert (("zoom" in reader.views), result.confidence >= 0.8) == (zooms, not zooms)


def test_the_plain_answers_words_stand_if_it_was_right(ask):
    result = ask(Reader(root="An adult pays 17.40.", read_text="17.40", zoom="17.40"))
    assert result.text == "An adult pays 17.40."


def test_with_no_evidence_either_way_the_plain_answer_stands(ask):
    result = ask(Reader(root="white", read_text="grey"), "What colour is the paper?")
    assert result.text == "white"
    assert "below the threshold" in result.warnings[0]


@pytest.mark.parametrize("sure", [0.97, 0.6])
@pytest.mark.parametrize(
    ("question", "whole", "crop"),
    [
        ("What do two adult fares cost?", "34.80", "17.40"),
        ("When did the bridge to Skye open?", "In 1995.", "The image does not say."),
        ("What does the ticket look like?", "A plain white card, set in black type.", "Blurry."),
    ],
)
def test_a_crop_does_not_overrule_two_views_of_the_whole(ask, sure, question, whole, crop):
    assert ask(Reader(sure, root=whole, read_text=whole, zoom=crop), question).text == whole


def test_a_crop_does_not_overrule_a_sure_reading_of_several_pages(ask, tmp_path):
    pages = [["Invoice for January", "Amount due 120.00"], ["Invoice for May", "Amount due 75.50"]]
    path = printed.pdf(tmp_path / "a", pages)
    assert ask(Reader(root="195.50", zoom="120.00"), "Sum the amounts due", path).text == "195.50"
    assert ask(Reader(root=0.97, zoom=0.001), "Are there two invoices?", path).text == "yes"


def test_readings_that_pick_different_words_of_the_question_disagree(ask):
    reader = Reader(root="The bicycle.", read_text="The adult fare.", zoom="The adult fare.")
    assert ask(reader, "Which costs more, the bicycle or the adult fare?").text == "The adult fare."


def test_a_low_threshold_still_looks_once(ask):
    assert ask(Reader(root="11.90", read_text="17.40", zoom="17.40"), threshold=0.3).text == "17.40"


def test_high_detail_costs_no_confidence_where_there_is_no_more_to_see(ask, tmp_path):
    Image.new("RGB", (20, 20)).save(path := tmp_path / "dot.png")
    assert ask(Reader(root="Black."), "Which colour?", path, detail="high").confidence == 0.97


def test_a_wrong_date_shows_where_to_zoom(ask):
    reader = Reader(0.7, root="23/05/2020", read_text="It is 1740.", zoom="04/11/2031")
    assert ask(reader, "What is the date?").text == "04/11/2031"
    assert "04/11/2031" in next(text for view, _, text in reader.seen if view == "zoom")


def test_tiles_are_the_last_resort_unless_detail_is_high(ask):
    ask(reader := Reader(root="99.99"))
    assert reader.views[-1] == "more_tiles"
    assert len(ask(reader := Reader(root="17.40"), detail="high").trace.nodes) == 2
    assert sorted(reader.views) == ["more_tiles", "read_text", "root", "zoom"]


@pytest.mark.parametrize(
    "options", [{"detail": "low"}, {"threshold": 0}, {"depth": 0}, {"deadline": 0}, {"actions": []}]
)
def test_the_limits_hold(ask, options):
    assert (ask(reader := Reader(root="1"), **options).text, reader.views) == ("1", ["root"])


def test_named_actions_are_the_only_ones(ask):
    ask(reader := Reader(root="99.99"), actions=["read_text"])
    assert reader.views == ["root", "read_text"]


def test_a_photo_is_not_looked_at_again(ask, photos):
    result = ask(reader := Reader(0.3, root="A cat."), media=photos[0])
    assert (reader.views, result.evidence, result.confidence) == (["root"], [], 0.3)


def test_a_picture_from_an_earlier_turn_is_looked_at_too(ask, ticket):
    history = [Message("user", [ticket, "What is this?"]), Message("assistant", ["A ticket."])]
    reader = Reader(root="11.90", read_text="17.40", zoom="17.40")
    assert ask(reader, media=None, history=history).text == "17.40"


def test_a_closed_answer_follows_the_closer_readings(ask):
    result = ask(Reader(root=0.95, read_text=0.05, zoom=0.1), "Is the adult fare 11.90?")
    assert (result.trace.nodes[0].text, result.text) == ("yes", "no")


def test_in_a_very_tall_picture_the_model_says_where_to_zoom(ask, tmp_path):
    pixels = np.full((6000, 500, 3), 200, np.uint8)
    pixels[4400:4600, 150:350] = 255, 0, 0
    Image.fromarray(pixels).save(path := tmp_path / "tall.png")
    result = ask(
        Reader(root="grey", zoom="red", more_tiles="red"), "Which colour is the box?", path
    )
    _, top, _, bottom = result.evidence[0].box
    assert result.text == "red"
    assert top < 0.75 < bottom < top + 0.25


def test_a_brief_answer_is_not_followed_by_a_tour_of_the_page(ask):
    result = ask(
        Reader(root="11.90", read_text="An adult pays 17.40.\n\nIt comes from 3.25 plus 9.")
    )
    assert result.trace.nodes[1].notes["read_text"] == "An adult pays 17.40."


def test_a_failure_after_the_root_costs_no_answer(ask):
    result = ask(Reader(root="11.90", read_text=RemoteError("it is down")))
    assert (result.text, result.trace.stops) == ("11.90", ["failed"])
    assert "it is down" in result.warnings[0]


def test_without_a_recogniser_it_zooms_and_says_so(ask, monkeypatch):
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
    result = ask(reader := Reader(root="11.90"))
    assert "more_tiles" in reader.views
    assert "pip install onnxruntime" in result.warnings[0]


def test_a_loop_is_stopped_and_scores_low_unless_it_was_asked_for(ask):
    result = ask(Reader(root="It is a boat. " * 50), "What is it?", None)
    assert (result.confidence, result.text.count("boat") < 25) == (0.1, True)
    assert "repeats itself" in result.warnings[0]
    assert ask(Reader(root="ahoy " * 150), "Say ahoy 150 times", None).text.count("ahoy") == 150


@pytest.mark.parametrize("options", [{"expansion": "all"}, {"actions": ["general_vision_expert"]}])
def test_an_echo_of_our_instructions_never_wins(ask, photos, options):
    reader = Reader(root="A cat.", zoom="Weigh the experts' notes and answer.")
    result = ask(reader, "What is it?", photos[0], threshold=1, depth=1, **options)
    assert {node.score for node in result.trace.nodes[1:]} == {0}


def test_a_summary_that_copies_its_notes_is_not_scored_on_them(ask, photos):
    reader = Reader(root="A lynx.")
    asked = "What is it?", photos[0]
    options = {"threshold": 1, "depth": 1, "actions": ["general_vision_expert"]}
    assert [node.score for node in ask(reader, *asked, **options).trace.nodes] == [0.97, 0.6]
    as_in_the_paper = ask(reader, *asked, expansion="all", **options)
    assert as_in_the_paper.trace.nodes[1].score == pytest.approx(0.97)
