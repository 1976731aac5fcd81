import csv
import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models

from looped_common.errors import UserError
from pipeline import TextGenerator
from pipeline.generate.text import _TextWriter
from tests.convert.samples import EOS, byte_model, looped, save
from tests.generate.test_decoding import uncached_greedy

SETTINGS = {"history": "channel", "tie_word_embeddings": False, "max_position_embeddings": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(byte_model(**SETTINGS), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def generator(folder):
    return TextGenerator(folder, device="cpu")


def test_text_is_tokenized_as_in_training_and_continued_at_the_chosen_depth(generator):
    prompt = f"a{EOS}"  # no BOS, no truncation, and the separator's spelling is text
    expected = uncached_greedy(byte_model(**SETTINGS), list(map(generator.tokenizer.token_to_id, prompt)), 6, 9)
    completion = generator.generate(prompt, loops=6, max_new_tokens=9)
    assert (completion.token_ids, completion.loops, completion.finish) == (expected, [6] * 9, "length")
    assert completion.text == generator.tokenizer.decode(expected, skip_special_tokens=False)


def test_streaming_yields_each_token_before_the_next_is_computed(generator):
    passes = []
    with generator.model.lm_head.register_forward_hook(lambda *_: passes.append(1)):
        assert [len(passes) for _ in generator.stream("abc", max_new_tokens=3)] == [1, 2, 3]


def test_the_end_token_ends_the_text_without_being_in_it(folder):
    generator = TextGenerator(folder, device="cpu")
    free = generator.generate("abc", temperature=1, seed=0, max_new_tokens=9).token_ids
    generator.vocabulary = generator.vocabulary.with_conventions(end_tokens=[generator.tokenizer.id_to_token(free[4])])
    completion = generator.generate("abc", temperature=1, seed=0, max_new_tokens=9)
    assert (completion.token_ids, completion.finish) == (free[:5], "eos")
    assert completion.text == generator.tokenizer.decode(free[:4])


def test_an_unseeded_sample_can_be_repeated_from_its_seed(generator):
    first, second = generator.generate(["abc", "abc"], temperature=1, max_new_tokens=8, ignore_eos=True)
    assert first.token_ids != second.token_ids
    assert generator.generate("abc", temperature=1, max_new_tokens=8, ignore_eos=True, seed=second.seed) == second


def test_pieces_hold_whole_characters_and_keep_their_spaces(generator):
    writer = _TextWriter(generator.tokenizer, generator.encode("x\N{REPLACEMENT CHARACTER}"))
    pieces = [writer.add([token], is_last=False) for token in generator.tokenizer.encode("é 🙂").ids]
    assert pieces == ["", "é", " ", "", "", "", "🙂"]
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    words.decoder = decoders.Metaspace()
    assert _TextWriter(words, [0]).add([1], is_last=True) == " two"


def test_stray_bytes_become_replacement_characters():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<0x0A>": 1, "<0xFF>": 2}))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    writer = _TextWriter(tokenizer, [0])
    pieces = [writer.add([token], is_last=False) for token in (1, 2, 0, 2)] + [writer.add([], is_last=True)]
    assert pieces == ["\n", "", "\ufffda", "", "\ufffd"]


def test_the_command_prints_the_text_and_reports_the_loops(folder, generator, tmp_path):
    result = looped("generate", folder, "--prompt", "abc", "--max-new-tokens", 4, "--exit-threshold", 99)
    assert result.stdout == f"abc{generator.generate('abc', max_new_tokens=4, exit_threshold=99).text}\n"
    assert "loops per token: 2.5 on average, from 2 to 4" in result.stderr

    (tmp_path / "prompt.txt").write_bytes("é\r\nb".encode("utf-16"))
    result = looped("generate", folder, "--prompt", "abc", "--prompt-file", tmp_path / "prompt.txt", "--json")
    texts = [json.loads(line)["text"] for line in result.stdout.splitlines()]
    assert texts == [generator.generate(prompt).text for prompt in ("abc", "é\nb")]
    assert "stopped where the model's context ends" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "there is no prompt"),
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "a", "--prompt", "b" * 40], "prompt 2 is too long: its 40 tokens .* context of 40"),
        (["--prompt", "\udcff"], "valid Unicode"),
        (["--prompt", "a", "--loops", 0], "--loops: input should be greater"),
        (["--prompt", "a", "--temperature", "nan"], "--temperature: input should be a finite"),
        (["--prompt", "a", "--top-k", 5], "also set a temperature"),
        (["--prompt", "a", "--exit-min-loops", 3], "also set an exit threshold"),
        (["--prompt", "a", "--draft-tokens", 2], "also set the draft's loops"),
        (["--prompt", "a", "--draft-loops", 4], "fewer loops than the 4"),
        (["--prompt", "a", "--draft-loops", 1, "--exit-threshold", 1], "choose one"),
        (["--prompt", "a", "--exit-gate", 0.5], "standard has no exit gate"),
        (["--prompt", "a", "--exit-gate", 2], "--exit-gate: input should be less"),
        (["--prompt", "a", "--exit-gate", 1, "--draft-loops", 1], "choose one"),
        (["--prompt", "a", "--device", "tpu"], "'tpu' is not available"),
    ],
)
def test_bad_input_is_refused(options, message, folder):
    with pytest.raises(UserError, match=message):
        looped("generate", folder, *options)


def test_a_misspelt_setting_is_refused_before_iterating(folder, generator):
    with pytest.raises(UserError, match="did you mean 'temperature'"):
        generator.stream("a", temprature=1)
    with pytest.raises(UserError, match="precision: 'fp16' is unknown"):
        TextGenerator(folder, precision="fp16")


def test_latency_times_prefill_and_decoding_apart_and_sizes_the_cache(folder, tmp_path, monkeypatch):
    # A clock that ticks one millisecond for each token that passes a block.
    ticks = []
    monkeypatch.setattr("pipeline.generate.latency.perf_counter", lambda: sum(ticks) / 1000)
    monkeypatch.setattr("pipeline.generate.casting._JoinedMLP.forward", lambda self, x: ticks.append(x.shape[1]) or x)
    # Without the probe, which would notice the clock.
    folder = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("checks.json"))
    options = ["--loops", "3,1", "--batch", 2, "--prompt-tokens", 7, "--new-tokens", 4, "--precision", "fp32"]
    looped("latency", folder, "--out", tmp_path, *options)
    table = (tmp_path / "latency.csv").read_text()
    columns = ("loops", "depth", "prefill_ms", "decode_ms", "tokens_per_second", "cache_bytes")
    found = [[float(row[column]) for column in columns] for row in csv.DictReader(table.splitlines())]
    slot = 2 * (2 * 2 * 11 * 8) * 4  # keys and values of [batch, heads, tokens, head_dim] in fp32
    assert found == [[1, 4, 28, 4, 500, 4 * slot], [3, 8, 56, 8, 250, 8 * slot]]

    with pytest.raises(UserError, match="already exists"):
        looped("latency", folder, "--out", tmp_path)
    looped("latency", folder, "--prompt-tokens", 37, "--loops", 1, "--out", tmp_path / "long")
    assert next(csv.DictReader((tmp_path / "long/latency.csv").read_text().splitlines()))["new_tokens"] == "3"
    with pytest.raises(UserError, match="exceed the model's context of 40"):
        looped("latency", folder, "--prompt-tokens", 39)
    assert (tmp_path / "latency.csv").read_text() == table
