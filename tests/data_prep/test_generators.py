"""Generated tasks, read back as words and solved by code that shares nothing with the generators."""

import itertools
import re
from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy.stats import binomtest
from tokenizers import Tokenizer

from data_prep import (
    IGNORE,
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
from looped_common.yaml_files import dump_yaml
from pipeline.execute.jobs import data_recipe
from pipeline.runtime.provenance import SOURCE
from pipeline.train.config import build_config
from tests.commands import looped
from tests.data_prep.file_server import FileServer
from tests.data_prep.helpers import EOS, all_bytes

MODEL = {"family": "qwen", "layout": "1x4"}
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


@pytest.fixture
def parity(tmp_path, monkeypatch):
    """The manual's plugin, and a recipe beside it."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "idea").mkdir()
    (source,) = re.findall(r"(?s)```python\n(# parity.py.*?)```", (SOURCE / "docs/data.md").read_text())
    (folder / "parity.py").write_text(source)
    (folder / "recipe.yaml").write_text(
        "plugins: [parity.py]\ngenerator: {name: parity, bits: 10, items: 50}\nout: out"
    )
    return folder / "parity.py"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def is_parity(folder, odd=1):
    items = stored(folder, "train")
    return all(labels == {len(words) - 1: str(int(words.count("1") % 2 == odd))} for words, labels in items)


def test_a_users_generator_is_known_by_its_code(parity, tmp_path, capsys):
    assert looped("data", "prepare", "idea/recipe.yaml") == 0 and is_parity(tmp_path / "out")
    level = read_task("out")[2]
    assert level.name == "parity/bits_10" and 50 < len(level.inputs) < 256  # a tenth of the 1,024 that there are
    edit(parity, "# parity.py", "# another comment")
    assert looped("data", "prepare", "idea/recipe.yaml") == 0
    edit(parity, "% 2", "% 2 ^ 1")
    assert looped("data", "prepare", "idea/recipe.yaml") == 1
    assert "different recipe, made with generator.plugin_code" in capsys.readouterr().err


def test_a_configs_recipe_keeps_its_version_of_a_plugin_and_takes_it_to_a_job(parity, tmp_path):
    def recipe(out):
        data = {"path": out, "recipe": {"generator": {"name": "parity", "items": 50}}}
        return data_recipe(build_config([{"plugins": [str(parity)], "model": MODEL, "data": data}], "config"))

    first, for_job = recipe("first"), recipe("job").model_dump(mode="json")
    edit(parity, "% 2", "% 2 ^ 1")
    second = recipe("second")
    parity.unlink()
    prepare(first), prepare(second)
    (tmp_path / "job.yaml").write_text(dump_yaml(for_job))
    assert looped("data", "prepare", "job.yaml") == 0
    assert is_parity(tmp_path / "first") and is_parity(tmp_path / "job") and is_parity(tmp_path / "second", odd=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("% 2", "% 2 + 1", "made the word '2', which is not in its vocabulary"),
        ("% 2", "% 0", r"parity\.py, line \d+: ZeroDivisionError"),
        ("def chance", "def luck", "must define chance"),
        ('add("parity")', 'add("chain")', "'chain' is taken"),
    ],
)
def test_a_faulty_generator_is_named(parity, tmp_path, capsys, old, new, message):
    edit(parity, old, new)
    assert looped("data", "prepare", "idea/recipe.yaml") == 1
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generator": {"name": "chian"}}, "did you mean 'chain'"),
        ({"generator": SMALL | {"step": 3}}, "unknown key 'step'; did you mean 'steps'"),
        ({"generator": SMALL | {"items": 10**12}}, "items"),
        ({"generator": {"name": "hops", "nodes": 8}}, "at least twice"),
        ({"generator": SMALL, "tokenizer": "gpt2"}, "leave out tokenizer"),
        ({"generator": SMALL, "plugins": ["mine.py"]}, "call pipeline.extend.load_plugin"),
        ({"generator": SMALL, "tokens": 100}, "leave out tokens"),
        ({"generator": SMALL, "seq_len": 8}, "an item of 13 words; raise seq_len"),
    ],
)
def test_bad_recipes_leave_nothing(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        prepare(Recipe(out=tmp_path / "out", **keys))
    assert not (tmp_path / "out").exists()
