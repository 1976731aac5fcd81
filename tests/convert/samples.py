"""Model folders with a tokenizer, and the command line run in this process."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from typer.testing import CliRunner

from pipeline.cli.main import app
from tests.tiny import tiny_model

EOS, BOS = "<|endoftext|>", "<s>"
VOCAB_SIZE = 258


def write_byte_tokenizer(path):
    """One token a byte. It adds BOS and truncates, as published ones do and as training did not."""
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS, BOS])
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 257)])
    tokenizer.enable_truncation(8)
    path.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return path


def byte_model(**settings):
    return tiny_model(**{"vocab_size": VOCAB_SIZE, **settings})


def save(model, folder, lineage=None):
    model.save(folder, write_byte_tokenizer(folder / "tokenizer.json"), EOS, lineage)
    return folder


def exported(model, folder, name="export", **options):
    from pipeline.convert.exporting import export_model

    export_model(save(model, folder / "model"), folder / name, **options)
    return folder / name


def load(folder, **settings):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **settings)


def looped(*arguments):
    """Bad input raises its error here, rather than becoming a line and an exit code."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result
