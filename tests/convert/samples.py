"""Model folders with a tokenizer, and the command line run in this process."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from typer.testing import CliRunner

from pipeline.cli.main import app
from pipeline.model.registry import load_plugin
from tests.tiny import tiny_model

EOS, BOS = "<|endoftext|>", "<s>"
VOCAB_SIZE = 258
EXAMPLES = Path(__file__).parents[2] / "examples"
# A scheme beside an objective, with each way to import Looped, and text that is hard to quote.
IDEA = r"""
import pipeline.extend as looped
from pipeline.extend import *

QUOTED = '''\n\'''' + '\\'


class Scaled(Linear):
    def forward(self, x):
        from pipeline.model.block import at_least_fp32

        return len(QUOTED) * at_least_fp32(super().forward(x))


@INITIAL.add("idea")
class Idea(looped.InitialScheme):
    def __init__(self, config):
        super().__init__(config)
        self.map = Scaled(config.hidden_size, config.hidden_size, std=0.02)

    def forward(self, hidden, anchor):
        return hidden + self.map(anchor)


@OBJECTIVES.add("idea")
class Loss(OBJECTIVES["final"]):
    pass  # '''"""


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


def plugin_model(folder, **more):
    (folder / "idea.py").write_text(IDEA)
    plugins = [load_plugin(folder / "idea.py"), load_plugin(EXAMPLES / "loop_lora.py")]
    settings = {"options": {"rank": 2}, "tie_word_embeddings": False, "max_position_embeddings": 32}
    return byte_model(initial="idea", variant="loop_lora", plugins=plugins, **settings | more)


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
