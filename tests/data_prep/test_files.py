"""Files as people have them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import lz4.frame
import pyarrow as pa
import pytest

from data_prep import prepare, prepare_part, read_texts
from data_prep.inputs import find_files
from looped_common.errors import UserError
from tests.data_prep.helpers import EOS, assert_holds, jsonl, make_texts, parquet_bytes, shard_bytes, write_jsonl

TEXTS = [*make_texts(120), "a\u2028b\u2029c\x85d\x0ce", f"spelled {EOS} out", "crlf\r\ninside", " ", "[not] {json}"]
CLEAN = jsonl(TEXTS, ensure_ascii=False)
RECORDS = [{"text": text} for text in TEXTS]


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def zstd_long(content):
    """As from `zstd --long=31` in a pipe: the frame's header asks for a window of 2 GiB."""
    return b"\x28\xb5\x2f\xfd\x00\xa8" + (len(content) << 3 | 1).to_bytes(3, "little") + content


def zipped(**files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def arrow_bytes(writer):
    sink, table = io.BytesIO(), pa.table({"id": range(len(TEXTS)), "text": TEXTS})
    with writer(sink, table.schema) as stream:
        stream.write_table(table, 30)
    return sink.getvalue()


VARIANTS = {
    "long-window.jsonl.zst": zstd_long(CLEAN.encode()),
    "a.jsonl.xz": lzma.compress(CLEAN.encode()),
    "a.jsonl.bz2": bz2.compress(CLEAN.encode()),
    "a.jsonl.lz4": lz4.frame.compress(CLEAN.encode()),
    "a.jsonl.zip": zipped(only=CLEAN),
    "stream.arrow": arrow_bytes(pa.ipc.new_stream),
    "file.arrow": arrow_bytes(pa.ipc.new_file),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "utf16-no-bom.jsonl": CLEAN.encode("utf-16-be"),
    "crlf.jsonl": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "blank-lines.jsonl": ("\n \n" + CLEAN.replace("\n", "\n\n")).encode(),
    "no-final-newline.jsonl": CLEAN[:-1].encode(),
    "joined-boms.jsonl": (jsonl(TEXTS[:9]).encode("utf-8-sig") + jsonl(TEXTS[9:]).encode("utf-8-sig")),
    "UPPER CASE [1].JSONL": CLEAN.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "array-in.jsonl": json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "capital.jsonl": jsonl(TEXTS, "Text").encode(),
    "extra.jsonl": "\n".join(
        json.dumps({f"k{n}": [n], "id": n % 2 or "x"} | r) for n, r in enumerate(RECORDS)
    ).encode(),
    "members.jsonl.GZ": gzip.compress(CLEAN.encode()[:999]) + gzip.compress(CLEAN.encode()[999:]),
    "frames.jsonl.zst": zstd(CLEAN.encode("utf-16")[:999]) + zstd(CLEAN.encode("utf-16")[999:]),
    "unpacked.jsonl.gz": CLEAN.encode(),
    "groups.parquet": parquet_bytes({"id": range(len(TEXTS)), "text": TEXTS}, row_group_size=7),
    "large.PARQUET": parquet_bytes({"Text": pa.array(TEXTS, pa.large_string()), "meta": [{"text": "no"}] * len(TEXTS)}),
    "view.parquet": parquet_bytes({"text": pa.array(TEXTS, pa.string_view())}),
    "dictionary.parquet": parquet_bytes({"text": pa.array(TEXTS).dictionary_encode()}),
    "binary.parquet": parquet_bytes({"text": [text.encode() for text in TEXTS]}),
}


def test_every_variant_gives_the_same_shards(recipe, tmp_path, bpe):
    clean = recipe("clean", input=[write_jsonl(tmp_path / "clean.jsonl", TEXTS)], shard_bytes=10**6)
    prepare(clean)
    assert_holds(clean.out, bpe, TEXTS)
    for name, content in VARIANTS.items():
        (tmp_path / name).write_bytes(content)
        made = recipe(f"out {name}", input=[tmp_path / name], shard_bytes=clean.shard_bytes)
        prepare(made, workers=1)
        assert shard_bytes(made.out) == shard_bytes(clean.out), name


def test_json_array_is_read_across_buffer_ends(tmp_path, monkeypatch):
    path = tmp_path / "array.json"
    path.write_text(json.dumps([record | {"n": -1.5e-7, "ok": False} for record in RECORDS], indent=1))
    for chunk in (1, 7, 100):
        monkeypatch.setattr("data_prep.text_files._CHUNK", chunk)
        assert list(read_texts([path])) == TEXTS
    path.write_text(json.dumps([{"text": "lone \ud83d half"}]))
    assert list(read_texts([path])) == ["lone \ufffd half"]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["one\ntwo\u2028still\n\n \nthree"]),
        ("paragraph", ["one\ntwo\u2028still", "three"]),
        ("line", ["one", "two\u2028still", "three"]),
    ],
)
def test_text_files(recipe, tmp_path, bpe, unit, expected):
    content = "one\ntwo\u2028still\n\n \nthree\n"
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text(content)
    (tmp_path / "texts/b.TXT").write_bytes(content[:-1].replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "texts/c.txt.gz").write_bytes(gzip.compress(f"\n{content}\n".encode("utf-8-sig")))
    made = recipe(input=[tmp_path / "texts"], text_unit=unit, seq_len=2, val_fraction=0)
    prepare(made)
    assert_holds(made.out, bpe, expected * 3)


def test_null_empty_and_surrogates_are_counted(recipe, tmp_path, bpe, texts):
    write_jsonl(tmp_path / "odd/a.jsonl", [None, "lone \ud83d high, lone \ude00 low", "", *texts, "whole \U0001f600"])
    raw = pa.array([b"raw \xed\xa0\x80 half", None, b"", b"fine"]).view(pa.string())
    (tmp_path / "odd/b.parquet").write_bytes(parquet_bytes({"text": raw}))
    (tmp_path / "odd/c.parquet").write_bytes(parquet_bytes({"text": [None, None]}))
    (tmp_path / "odd/d.parquet").write_bytes(parquet_bytes({"text": pa.array([], pa.string())}))
    (tmp_path / "odd/e.jsonl").touch()
    made = recipe(input=[tmp_path / "odd"], val_fraction=0, seq_len=2)
    documents = prepare(made).documents
    assert (documents.read, documents.empty, documents.repaired) == (len(texts) + 10, 6, 2)
    repaired = ["lone \ufffd high, lone \ufffd low", *texts, "whole \U0001f600", "raw \ufffd half", "fine"]
    assert_holds(made.out, bpe, [*repaired, *[""] * 6])


GOOD = jsonl(make_texts(150)).encode()
BAD = {
    "cut.jsonl": (GOOD + b'{"text": "no end\n' + GOOD, "line 151: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(b"\n" + GOOD + b"{]\n"), "line 152: not valid JSON"),
    "two-on-a-line.jsonl": (b'{"text": "a"} {"text": "b"}\n', "line 1: not valid JSON"),
    "latin1.jsonl": (GOOD + '{"text": "café"}\n'.encode("latin-1"), "line 151: not UTF-8"),
    "latin1.txt": (b"a\n" * 9000 + "café\n".encode("latin-1"), "line 9001: not UTF-8"),
    "number.jsonl": (GOOD + b'{"text": 5}\n', "line 151: 'text' holds 5"),
    "bare.jsonl": (GOOD + b'"text"\n', "line 151: expected a JSON object"),
    "column.jsonl": (b'{"id": 1, "body": "x"}\n', "line 1: no column 'text'.*'id', 'body'"),
    "ambiguous.jsonl": (b'{"Text": "a", "TEXT": "b"}\n', "no column 'text'.*'Text', 'TEXT'"),
    "comma.json": (b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
    "unclosed.json": (b'[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
    "short.jsonl.gz": (gzip.compress(GOOD)[:-200], "cut short"),
    "short.jsonl.zst": (zstd(GOOD)[:-200], "cut short"),
    "column.parquet": (parquet_bytes({"id": [1], "body": ["x"]}), "no column 'text'.*'id', 'body'"),
    "numbers.parquet": (parquet_bytes({"text": [1]}), "holds int64"),
    "lists.parquet": (parquet_bytes({"text": [["a"]]}), "holds list"),
    "latin1.parquet": (parquet_bytes({"text": [b"a", b"b", b"caf\xe9"]}, row_group_size=2), "row 3: not UTF-8"),
    "short.parquet": (parquet_bytes({"text": TEXTS})[:-50], "cut short"),
    "table.xlsx": (b"text\nhello\n", "not a format that can be read"),
    "short.jsonl.xz": (lzma.compress(GOOD)[:-200], "cut short"),
    "short.jsonl.lz4": (lz4.frame.compress(GOOD)[:-200], "cut short"),
    "short.arrow": (arrow_bytes(pa.ipc.new_stream)[:-200], "cut short"),
    "two.jsonl.zip": (zipped(a=GOOD, b=GOOD), "archive of 2 files; unpack"),
    "padded.txt": (b"plain\nASCII" + bytes(400), "line 2: holds NUL bytes.*encoding="),
    "column.csv": (b"id;body\n1;x\n", "line 1: no column 'text'.*'id', 'body'"),
    "twice.csv": (b"text,text\na,b\n", "2 columns named 'text'"),
    "unquoted.csv": (b'id,text\n1,"a\nb"\n2,yes, and\n', r"line 4: has 3 cell\(s\) and the header 2"),
    "unclosed.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: not valid CSV"),
    "latin1.csv": ("text\ncafé\n".encode("cp1252"), "line 2: not UTF-8 text.*encoding=windows-1252"),
    "long.jsonl": (GOOD + jsonl(["a" * 30_000]).encode(), "line 151: .*limit of 20,000 bytes"),
    "wide.jsonl": (jsonl(["é" * 15_000], ensure_ascii=False).encode(), "line 1: .*limit of 20,000 bytes"),
    "long.json": (json.dumps([{"text": "a" * 3_000_000}]).encode(), "line 1: .*limit of 20,000 bytes"),
    "long.txt": (b"line\n" * 5000, "limit of 20,000 bytes.*text_unit"),
    "long.parquet": (parquet_bytes({"text": ["a", "a" * 30_000]}), "row 2: .*limit of 20,000 bytes"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_file_is_named_in_one_line(recipe, tmp_path, name):
    content, message = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}") as error:
        prepare(recipe(input=[tmp_path / name], max_document_bytes=20_000))
    assert "\n" not in str(error.value)
    assert not (recipe().out / "manifest.json").exists()


def test_paths_and_globs(tmp_path, capsys):
    root = tmp_path / "my [raw] data"
    for name in ("a[1].jsonl", "a1.jsonl", "B.JSONL", "deep/c.jsonl", ".hidden.jsonl"):
        write_jsonl(root / name, [name])
    (root / "README.md").write_text("not a document")
    assert list(read_texts([root / "a[1].jsonl"])) == ["a[1].jsonl"]
    assert list(read_texts([root / "*.jsonl"])) == ["B.JSONL", "a1.jsonl", "a[1].jsonl"]
    assert list(read_texts([root / "*"])) == ["B.JSONL", "a1.jsonl", "a[1].jsonl"]
    assert (
        list(read_texts([root]))
        == list(read_texts([root / "**/*.jsonl"]))
        == ["B.JSONL", "a1.jsonl", "a[1].jsonl", "deep/c.jsonl"]
    )
    assert list(read_texts([root / "deep", root / "a1.jsonl", root / "deep/*"])) == ["deep/c.jsonl", "a1.jsonl"]
    warnings = capsys.readouterr().err
    assert "README.md" in warnings and "more than once" in warnings
    for pattern, message in (("*.parquet", "matches no file"), ("typo.jsonl", "no such file")):
        with pytest.raises(UserError, match=message):
            list(read_texts([root / "a1.jsonl", root / pattern]))


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "*/*/*.jsonl"])
def test_a_folder_that_may_not_be_read_is_not_passed_over(tmp_path, monkeypatch, pattern):
    for name in ("ours/1/a.jsonl", "theirs/1/a.jsonl"):
        write_jsonl(tmp_path / name, [name])
    monkeypatch.setattr("os.access", lambda path, _: path.name != "theirs")  # root may read anything
    with pytest.raises(UserError, match="theirs: may not be read"):
        list(read_texts([tmp_path / pattern]))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, как твои дела сегодня", "“Hello,” she said"])
def test_utf_16_without_a_mark_needs_the_key(recipe, bpe, tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r"NUL bytes.*encoding=utf-16"):
        list(read_texts([tmp_path / "a.txt"]))
    made = recipe(input=[tmp_path / "a.txt"], encoding=encoding, seq_len=2, val_fraction=0)
    prepare(made, workers=1)
    assert_holds(made.out, bpe, [text])
    with pytest.raises(UserError, match=f"different recipe.*encoding {encoding}"):
        prepare(made.model_copy(update={"encoding": None}))


CELLS = ["NA", "007", "1,5; or\t2", 'she said "oui, café"', "two\nlines", "null", " € ", "x" * 200_000]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("columns", [["Text "], ["id", "text", "note"]])
@pytest.mark.parametrize(("title", "encoding"), [("", "utf-8-sig"), ("My corpus, 2024\r\n\r\n", "utf-16")])
def test_tables_as_spreadsheets_save_them(tmp_path, separator, columns, title, encoding):
    table = io.StringIO()
    rows = [[cell] if len(columns) == 1 else [1, cell, "a,b"] for cell in CELLS]
    csv.writer(table, delimiter=separator).writerows([columns, *rows, [""] * len(columns)])
    (tmp_path / "a.csv").write_bytes((title + table.getvalue()).encode(encoding))
    assert list(read_texts([tmp_path / "a.csv"])) == CELLS


def test_the_encoding_key_yields_to_a_byte_order_mark(recipe, bpe, tmp_path):
    for name, encoding in (("a.tsv", "cp1252"), ("b.tsv", "utf-8-sig")):
        (tmp_path / name).write_bytes("id\ttext\r\n1\t“café” €\r\n".encode(encoding))
    made = recipe(input=[tmp_path / "*.tsv"], encoding="Windows-1252", seq_len=2, val_fraction=0)
    prepare(made, workers=1)
    assert_holds(made.out, bpe, ["“café” €"] * 2)
    with pytest.raises(ValueError, match="not a known encoding"):
        recipe(encoding="ansi-ish")


CARD = "---\nconfigs:\n- config_name: default\n  data_files: web/*\n---\n"


@pytest.mark.parametrize(
    "names",
    [
        "data/train-0.parquet dataset_infos.json CHANGELOG.md checksums.txt",
        "part-0.parquet part-1.parquet urls.txt stats.json scores.csv",
        "train.parquet test.parquet validation.parquet",
        "train/0.parquet train/1.parquet dev/0.parquet train/0.jsonl",
        "data/train-00000-of-00001.parquet data/train_long-00000-of-00001.parquet",
        "README.md web/0.parquet books/0.parquet",
    ],
)
def test_a_folder_gives_the_files_that_datasets_takes(tmp_path, capsys, names):
    import datasets

    root = tmp_path / "corpus"
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        other = CARD if name == "README.md" else "{}"
        (root / name).write_bytes(parquet_bytes({"text": [name]}) if name.endswith("parquet") else other.encode())
    expected = datasets.load_dataset_builder(str(root), cache_dir=str(tmp_path / "cache")).config.data_files["train"]
    assert find_files([root]) == sorted(expected)
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in names.split() if str(root / name) not in expected)


def test_a_word_in_the_name_of_one_text_is_no_split(tmp_path):
    for name in ("a.txt", "b.md", "train journey.txt"):
        (tmp_path / name).write_text(name)
    assert list(read_texts([tmp_path])) == ["a.txt", "b.md", "train journey.txt"]


def test_notes_do_not_outvote_a_corpus_and_an_idle_choice_is_warned_of(tmp_path, capsys):
    for name in ("corpus.csv", "CITATION.md", "CONTRIBUTING.md"):
        (tmp_path / name).write_text("text")
    assert find_files([tmp_path], subset="en") == find_files([tmp_path / "*.csv"], split="test")
    warnings = capsys.readouterr().err
    assert "'en' chooses nothing" in warnings and "is read whole" in warnings


def test_folders_saved_by_datasets(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": TEXTS[at::2]}) for at, name in enumerate(["train", "other"])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "other": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "a cached copy"})
    assert list(read_texts([tmp_path / "saved"])) == TEXTS[::2]
    assert list(read_texts([tmp_path / "saved/other"])) == list(read_texts([tmp_path / "saved/other/*"])) == TEXTS[1::2]
    assert find_files([tmp_path / "saved"], split="other") == find_files([tmp_path / "saved/other"])


@pytest.mark.parametrize("begin", [prepare, lambda made: prepare_part(made, 0, 2)])
def test_a_folder_made_when_every_file_was_taken_is_still_the_recipes(recipe, bpe, tmp_path, texts, begin):
    files = [write_jsonl(tmp_path / "web" / name, texts) for name in ("test.jsonl", "train.jsonl")]
    begin(recipe(input=files))
    for path in (*recipe().out.glob("manifest.json"), *recipe().out.glob("*/plan.json")):
        content = json.loads(path.read_text())
        del content["source"]["passed_over"]  # as 0.1.0 wrote it
        path.write_text(json.dumps(content))
    prepare(recipe(input=[tmp_path / "web"]))
    assert_holds(recipe().out, bpe, texts * 2)
    assert prepare(recipe("new", input=[tmp_path / "web"])) == prepare(recipe("new", input=[tmp_path / "web"]))
    assert_holds(recipe("new").out, bpe, texts)


def test_copies_and_empty_files_are_warned_of(recipe, corpus, tmp_path, capsys):
    prepare(recipe("single"))
    assert "repeat" not in capsys.readouterr().err
    (tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    (tmp_path / "link.jsonl").symlink_to(corpus)
    (tmp_path / "failed.jsonl").touch()
    assert prepare(recipe(input=[tmp_path / "*.jsonl*"])).documents.kept == 600
    warnings = capsys.readouterr().err
    assert "2 input file(s) seem to repeat another" in warnings and "1 input file(s) are empty" in warnings


def test_output_inside_the_input_folder_is_not_input(recipe, tmp_path):
    made = recipe(input=[tmp_path])
    assert prepare(made) == prepare(made)


QUOTES = ['"Hello," she said.', '"It never closes', 'A 5" disk', 'until here"', '"Whole."', "plain"]


@pytest.mark.parametrize("texts", [QUOTES, QUOTES[1:2] + QUOTES[3:], QUOTES[4:]], ids=["broken", "merging", "whole"])
@pytest.mark.parametrize("first_cell", ["", "7\t"], ids=["one column", "two"])
def test_a_tsv_file_of_sentences_has_one_a_row(tmp_path, texts, first_cell):
    (path := tmp_path / "a.tsv").write_text("".join(f"{first_cell}{text}\n" for text in ["text", *texts]))
    assert list(read_texts(path)) == texts


@pytest.mark.parametrize("texts", [QUOTES, ["two\n\nparagraphs", "plain"], ["a\ttab", "plain"]], ids=range(3))
@pytest.mark.parametrize("cells", [[], ["7"]], ids=["one column", "two"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_file_with_quoted_cells_is_read_as_it_was_written(tmp_path, texts, cells, quoting):
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([*cells, text] for text in ["text", *texts])
    assert list(read_texts(path)) == texts
