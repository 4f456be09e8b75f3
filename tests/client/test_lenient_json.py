"""The rewriter of arguments, against Python's own readers of JSON and of its literals."""

import json
from random import Random

import pytest

from tests.support.streams import chunkings
from ullage_client.gateway.replies.lenient_json import JsonRewriter


def rewritten(chunks):
    """None if the object never closes."""
    rewriter, output = JsonRewriter(), ""
    for chunk in chunks:
        position = 0
        while position < len(chunk):
            position = rewriter.read(chunk, position)
            output += rewriter.take_output()
            if not rewriter.depth:
                return output
    return None


def random_object(random, depth=3):
    def text():
        return "".join(random.choices("a \n\t\"'\\/{}[],:é🦒<", k=random.randint(0, 5)))

    def value(depth):
        kind = random.randrange(5 if depth else 3)
        if kind == 3:
            return [value(depth - 1) for _ in range(random.randint(0, 3))]
        if kind == 4:
            return random_object(random, depth - 1)
        return text() if kind else random.choice([True, False, None, 0, -12, 1.5e-30, 10**30])

    return {text(): value(depth) for _ in range(random.randint(0, 3))}


def test_json_is_unchanged_and_its_common_misspellings_mean_the_same():
    for seed in range(300):
        random = Random(seed)
        value = random_object(random)
        style = random.choice([{}, {"indent": 1}, {"separators": (" , ", " : ")}, {"separators": (",", ":")}])
        text = json.dumps(value, ensure_ascii=random.random() < 0.5, **style)
        for chunks in chunkings(text, random):
            assert rewritten(chunks) == text, seed
        for misspelt in (repr(value), text.replace("\\n", "\n").replace("\\t", "\t")):
            for chunks in chunkings(misspelt, random):
                assert json.loads(rewritten(chunks)) == value, seed


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": "x\ny\x01"}', {"a": "x\ny\x01"}),
        ('{"a": [1, 2, ], "b": {"c": 3,},\n}', {"a": [1, 2], "b": {"c": 3}}),
        (r'{"a": "\d+\.\users \u12"}', {"a": r"\d+\.\users \u12"}),
        ('{"a": "print("hi")", "b": "say "no""}', {"a": 'print("hi")', "b": 'say "no"'}),
        ("{'a': 'it's'}", {"a": "it's"}),
        ("{city: New York , at: http://a/b, n: NaN}", {"city": "New York", "at": "http://a/b", "n": "NaN"}),
        (
            '{"a": 1 // one, or "two"\n "b": "x" // x\n "c": "y"\n "d": }',
            {"a": 1, "b": "x", "c": "y", "d": None},
        ),
        ('{"a": [1, [2}', {"a": [1, [2]]}),
    ],
)
def test_what_models_commonly_write_is_understood(text, value):
    for chunks in chunkings(text):
        assert json.loads(rewritten(chunks)) == value


def test_whatever_closes_is_valid_json():
    closed_count = 0
    for seed in range(3000):
        random = Random(seed)
        fragments = [*"{}[],:\"'\\ \n\0/u01-.eé\xa0", '"a"', '"a": ', "//", "true", "NaN", "Infinity"]
        text = "{" + "".join(random.choices(fragments, k=random.randint(0, 12))) + "}}"
        (output,) = {rewritten(chunks) for chunks in ([text], text)}
        if output is not None:
            closed_count += 1
            assert isinstance(json.loads(output, parse_constant=pytest.fail), dict), seed
    assert closed_count > 1500
