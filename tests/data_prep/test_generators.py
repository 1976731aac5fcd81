"""Generated tasks, read back as words and solved by code that shares nothing with the generators."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy.stats import binomtest
from tokenizers import Tokenizer

from data_prep import (
    GENERATORS,
    IGNORE,
    DataGenerator,
    Recipe,
    ShardReader,
    fetch,
    finish,
    generated,
    local_folder,
    prepare,
    prepare_part,
    read_task,
    verify,
)
from data_prep.generators import Chain
from looped_common.errors import UserError
from tests.data_prep.file_server import FileServer
from tests.data_prep.helpers import EOS, all_bytes

SMALL = {"name": "chain", "items": 300, "test_items": 4, "test_steps": 13}


def as_words(folder, inputs, labels):
    """(words, {position: label}) of each item."""
    word = {id_: word for word, id_ in Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab().items()}
    return [
        ([word[id_] for id_ in row if word[id_] != EOS], {at: word[id_] for at, id_ in enumerate(own) if id_ != IGNORE})
        for row, own in zip(inputs.tolist(), labels.tolist(), strict=True)
    ]


def stored(folder, split):
    reader = ShardReader(folder, split)
    return as_words(folder, *reader.samples(range(len(reader)))[:2])


@pytest.fixture(scope="module", params=["chain", "hops", "addition"])
def task(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task") / request.param
    prepare(Recipe(generator={"name": request.param, "items": 3000, "test_items": 300}, out=folder, shard_bytes=10**6))
    levels = {level.name: (level, as_words(folder, level.inputs, level.labels)) for level in read_task(folder)}
    return folder, stored(folder, "train"), levels


def solve_chain(words, table):
    return dict(list(enumerate(itertools.accumulate(words, lambda value, move: table[value, move])))[1:])


def solve_hops(words, _):
    colon = words.index(":")
    successor = dict(zip(words[:colon:2], words[1:colon:2], strict=True))
    return dict(list(enumerate(itertools.accumulate(words[colon + 1 :], lambda at, _: successor[at]), colon + 1))[1:])


def solve_addition(words, _):
    plus, equals, carry, digits = words.index("+"), words.index("="), 0, []
    for first, second in zip(words[:plus], words[plus + 1 : equals], strict=True):
        carry, digit = divmod(int(first) + int(second) + carry, 10)
        digits.append(str(digit))
    assert words[equals + 1 :] == digits
    return dict(enumerate([*digits, str(carry)], equals))


def test_labels_are_those_of_an_independent_solver(task):
    folder, train, levels = task
    solve = {"chain": solve_chain, "hops": solve_hops, "addition": solve_addition}[folder.name]
    table = {(words[0], words[1]): labels.get(1) for words, labels in train}  # a chain's first steps show its rules
    assert len(train) == 3000 and all(labels == solve(words, table) for words, labels in train + stored(folder, "val"))
    for level, items in levels.values():
        assert len(items) == 300
        for words, labels in items:
            solution = list(solve(words, table).items())
            if folder.name == "addition":
                assert list(labels.items()) == solution and len(solution) == level.difficulty + 1
            else:
                assert list(labels.items()) == [solution[level.difficulty - 1]]
    verify(folder, workers=1)


def test_the_test_is_unseen_and_goes_beyond_training(task):
    folder, train, levels = task
    seen, val = {tuple(words) for words, _ in train}, {tuple(words) for words, _ in stored(folder, "val")}
    longest = max(map(len, seen))
    assert len(val) > 20 and not seen & val
    for level, items in levels.values():
        assert not {tuple(words[:longest]) for words, _ in items} & (seen | val)
        assert len({tuple(words) for words, _ in items}) == len(items)
        assert level.is_trained == (len(items[0][0]) <= longest)
    hardest = {"chain": "chain/steps_16", "hops": "hops/hops_8", "addition": "addition/digits_9"}[folder.name]
    assert list(levels)[-1] == hardest and not levels[hardest][0].is_trained


SHORTCUTS = {
    "the commonest answer": lambda words: (),
    "the last word": lambda words: words[-1],
    "the first word": lambda words: words[0],
    "the word before the last": lambda words: words[-2],
    "the start of the walk": lambda words: words[words.index(":") + 1] if ":" in words else (),
}


def test_no_shortcut_beats_chance(task):
    """Each is fitted on half of a level's items and scored on the rest. In addition, one word gives away one digit."""
    folder, _, levels = task
    for (name, shortcut), (level, items) in itertools.product(SHORTCUTS.items(), levels.values()):
        answers, cases = defaultdict(Counter), []
        for words, labels in items:
            cases.append((shortcut(words[: min(labels) + 1]), tuple(labels.values())))
        for clue, answer in cases[::2]:
            answers[clue][answer] += 1
        right = sum(max(answers[clue], key=answers[clue].get, default=None) == answer for clue, answer in cases[1::2])
        chance = level.chance * (10 if folder.name == "addition" and name != "the commonest answer" else 1)
        assert binomtest(right, 150, chance, "greater").pvalue > 1e-4, (name, level.name)


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_needs_every_word_and_their_order(seed):
    table = np.array(Chain(seed=seed).permutations)
    assert (np.arange(5) == np.sort(table, axis=0).T).all() and (np.sort(table, axis=1) == np.arange(5)).all()
    assert any((one[other] != other[one]).any() for one, other in itertools.combinations(table, 2))


def test_the_seed_alone_decides_the_folder(tmp_path, monkeypatch):
    def recipe(out, **keys):
        return Recipe(generator=SMALL, out=tmp_path / out, shard_bytes=100_000, **keys)

    first = prepare(recipe("whole"))
    assert (first.seq_len, first.vocab_size, first.format_version) == (13, 11, 2) and prepare(recipe("whole")) == first
    made = Recipe(**recipe("in parts").model_dump(mode="json"))  # as a Slurm job gets it
    fetch(made)
    prepare_part(made, 0, 2)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(generated.Manifest, "write")  # dies with all else written
        finish(made)
    finish(made)
    (made.out / "task.json").write_text("{}")
    with pytest.raises(UserError, match=r"task\.json: is missing or altered"):
        read_task(made.out)
    prepare(made)
    assert all_bytes(made.out) == all_bytes(tmp_path / "whole")
    assert prepare(recipe("other", seed=1)).fingerprint != first.fingerprint
    with pytest.raises(UserError, match=r"different recipe.*generator\.seed 0, not 1"):
        prepare(recipe("whole", seed=1))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FileServer(made.out) as server:
        assert len(read_task(local_folder(server.url, tmp_path / "cache", shards=False))) == 13


class Parity(DataGenerator):
    bits: int = 10
    answers: str = "01"

    def vocabulary(self):
        return ["0", "1"]

    def trained(self):
        return range(self.bits - 2, self.bits + 1)

    def tested(self):
        return range(self.bits, self.bits + 2)

    def item(self, rng, difficulty):
        words = rng.choices("01", k=difficulty)
        return words, [None] * (difficulty - 1) + [self.answers[words.count("1") % 2]]

    def chance(self, difficulty):
        return 0.5


def test_a_users_generator_is_known_by_its_code(tmp_path, monkeypatch):
    monkeypatch.setitem(GENERATORS, "parity", Parity)
    monkeypatch.setattr(Parity, "plugin_code", "first", raising=False)
    keys = {"generator": {"name": "parity", "items": 50}, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="made the word 'y', which is not in its vocabulary"):
        prepare(Recipe(**keys | {"generator": {"name": "parity", "answers": "0y"}}))
    assert prepare(Recipe(**keys)).seq_len == 10
    train, (easier, harder) = stored(tmp_path / "out", "train"), read_task(tmp_path / "out")
    assert all(labels == {len(words) - 1: str(words.count("1") % 2)} for words, labels in train)
    assert 50 < len(easier.inputs) < 256 and harder.name == "parity/steps_11"  # a tenth of the 1,024 that there are
    monkeypatch.setattr(Parity, "plugin_code", "edited")
    with pytest.raises(UserError, match="plugin_code first, not edited"):
        prepare(Recipe(**keys))
    with pytest.raises(ValueError, match="'chain' is taken"):
        GENERATORS.add("chain")(Parity)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generator": {"name": "chian"}}, "did you mean 'chain'"),
        ({"generator": SMALL | {"step": 3}}, "unknown key 'step'; did you mean 'steps'"),
        ({"generator": SMALL | {"items": 10**12}}, "items"),
        ({"generator": {"name": "hops", "nodes": 8}}, "at least twice"),
        ({"generator": SMALL, "tokenizer": "gpt2"}, "leave out tokenizer"),
        ({"generator": SMALL, "tokens": 100}, "leave out tokens"),
        ({"generator": SMALL, "seq_len": 8}, "an item of 13 words; raise seq_len"),
    ],
)
def test_bad_recipes_leave_nothing(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        prepare(Recipe(out=tmp_path / "out", **keys))
    assert not (tmp_path / "out").exists()
