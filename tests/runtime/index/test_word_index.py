import random

import pytest

from magus_runtime.index.keywords import KeywordIndex, search_terms
from magus_runtime.index.word_index import Line, WordQuery, mentions, stemmed


def ranked(query, *texts):
    return [match.number for match in WordQuery(query).ranked({"a": "\n".join(stemmed(texts))})]


def test_coverage_is_that_of_sqlites_own_search():
    rng, text = random.Random(0), "bee bees hive flies fly Zoë zoe 482 the wax waxed 雨 水"
    words = text.split()
    files = {name: [" ".join(rng.choices(words, k=4)) for _ in range(20)] for name in "abc"}
    stems = {name: "\n".join(stemmed(texts)) for name, texts in files.items()}
    for query in (" ".join(["wax", *rng.sample(words, 2)]) for _ in range(30)):
        terms = list(
            dict(zip(stemmed(search_terms(query)), search_terms(query), strict=True)).values()
        )
        wanted = {
            (name, *match)
            for name, texts in files.items()
            for match in KeywordIndex(texts).matches(terms)
            if match.coverage >= 0.5
        }
        assert {match[:3] for match in WordQuery(query).ranked(stems)} == wanted


@pytest.mark.parametrize(
    ("query", "texts", "wanted"),
    [
        ("queen bee", ["bee", "a bee, a queen", "so the queen bees left"], [2, 1, 0]),
        ("queen bee", ["bee", "bee", "the queen"], [2, 0, 1]),
        ("to be or not to be", ["not to be", "To be, or not to be!"], [1]),
        ("honeybees", ["honey", "the honey bees"], [1]),
        ("Tchaikovsky", ["chai", "by Tchaikowsky"], [1]),
        ("planet", ["plant", "planets"], [1]),
        ("1234567890", ["1234567891"], []),
        ("図書館", ["今日は図書館へ", "館"], [0]),
        ('"OR" NEAR(*', ["near"], [0]),
        ("2000 eggs", ["2, 000", "2,000 eggs"], [1]),
        ("1,250.50", ["1250.50", "50 of them"], [0]),
        ("de\u0301ja\u0300", ["de ja", "Déjà"], [1]),
        ("strasse five", ["Straße \ufb01ve"], [0]),
        ("?!", ["", "a"], []),
    ],
)
def test_ranking(query, texts, wanted):
    assert ranked(query, *texts) == wanted


def test_the_closest_lines_come_first():
    passage = list(map(Line, ["queen", "x", "x", "bees", "y", "a queen", "bee"]))
    assert mentions(passage, stemmed(["queen", "bee"])) == [[5, 6], [0, 3]]
    assert mentions(passage, stemmed(["bee"])) == [[3], [6]]
