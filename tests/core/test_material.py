"""Near copies, the groups that they form, and the fixed split."""

import numpy as np
import pytest

import selfrec
from selfrec.core.lengths import count_words, equalised
from selfrec.core.material import Allowed, Material, group, shared
from selfrec.core.near_copies import families, normalised
from selfrec.games.mirror.lists import builtin_words

WORDS = builtin_words()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def some(rng, count, vocabulary=48):
    return " ".join(rng.choice(WORDS[:vocabulary], count))


def partition(texts):
    found = families(list(map(normalised, texts)))
    return np.unique(found, return_index=True)[1][np.unique(found, return_inverse=True)[1]].tolist()


@pytest.mark.parametrize(("kinds", "copies"), [(12, 5), (30, 2), (4, 10), (12, 150)])
def test_a_serial_number_and_a_few_changed_words_hide_no_copy(rng, kinds, copies):
    def edited(text):
        words = np.array(text.split(), dtype=object)
        words[rng.choice(20, 3, replace=False)] = rng.choice(WORDS, 3)
        return " ".join(words)

    questions, replies = ([some(rng, n) for _ in range(kinds)] * copies for n in (6, 20))
    numbered = [f"#{rng.integers(10**6)}: {question}?" for question in questions]
    for texts in (numbered, map(edited, replies)):
        assert partition(texts) == list(range(kinds)) * copies


def test_templates_and_chance_make_no_copies(rng):
    systems = [some(rng, 200, 160) for _ in range(3)]
    for texts in (
        [f"Tell me a fact about the number {n}." for n in range(12)],
        [f"{systems[n % 3]} {some(rng, 12, 160)}" for n in range(90)],
        [some(rng, 16) for _ in range(300)],
    ):
        assert partition(texts) == list(range(len(texts)))


def test_a_name_matches_itself_alone_and_a_short_reply_nothing():
    long = "what is the tallest mountain on the planet mars"
    learnt = [[Material(long, "name")], [Material("It is.", "reply")], [Material("Who?")]]
    tested = [[Material(long.upper())], [Material(f"{long} today", "name")], learnt[1], learnt[2]]
    assert list(zip(*shared(learnt, tested).nonzero(), strict=True)) == [(0, 0), (3, 2)]


def test_groups_join_through_a_chain_of_material():
    material = [[Material(each) for each in texts] for texts in ("ab", "c", "bd", "", "de")]
    assert group(material, [5, 6, 7, 8, 9]).ids.tolist() == [5, 6, 5, 8, 5]


def test_the_parts_split_three_to_one_whatever_the_order_the_replies_and_the_other_rows(rng):
    prompts = [some(rng, 8, 160) for _ in range(400)]

    def test_part(prompts):
        material = [[Material(prompt), Material(some(rng, 9), "reply")] for prompt in prompts]
        train, test = (Allowed(part).among(material) for part in ("train", "test"))
        assert sorted(train + test) == list(range(len(prompts)))
        return {prompts[i].lower() for i in test}

    whole = test_part(prompts)
    assert 80 < len(whole) < 120
    assert test_part([each.upper() for each in prompts[:99:-1]]) == whole - set(prompts[:100])


def test_using_up_the_material_is_refused():
    with pytest.raises(selfrec.UsageError, match="no material"):
        Allowed(seen=[[Material("Why?")]]).among([[Material("why")]])


@pytest.mark.parametrize(
    ("texts", "cut"),
    [
        (["One, two, three.", "Un deux trois"], ["One, two", "Un deux"]),
        (["a b c d.", "e - f g h i j k"], ["a b c", "e - f g"]),
        (["我喜欢猫。", "他今天没有来上班。"], ["我喜欢", "他今天"]),
        (["...", "Yes, I do!"], ["...", "Yes"]),
    ],
)
def test_texts_are_cut_to_one_number_of_words_with_no_closing_punctuation(texts, cut):
    assert equalised(texts) == cut
    assert len(set(map(count_words, cut))) == 1
