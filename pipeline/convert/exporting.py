"""Writing a folder for transformers, and checking it by loading it as its users will."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import pipeline.model
from looped_common.errors import UserError
from looped_common.files import write_json, write_text
from looped_common.privacy import is_location
from looped_common.progress import warn
from looped_common.settings import flatten
from pipeline.convert.architectures import SHARED_KEYS
from pipeline.convert.card import find_scores, model_card
from pipeline.convert.folders import new_folder, refuse_existing
from pipeline.convert.looped_format import FORMAT_VERSION, HEAD, PLUGINS, export_weights, what_import_needs
from pipeline.convert.servable import why_unservable
from pipeline.convert.unrolling import check_unrollable, stock_config, stock_weights
from pipeline.convert.vocabulary import check_exported_vocabulary, export_vocabulary, token_settings
from pipeline.inference.loading import open_model, open_vocabulary
from pipeline.model import LoopedLM, check_loops, load_model
from pipeline.model.cost import as_run
from pipeline.model.folder import CONFIG, TOKENIZER, WEIGHTS
from pipeline.model.registry import Plugin, blame_plugin
from pipeline.runtime.weights import check_unchanged, identify_weights

WRAPPER, SERVING = "modeling_looped", "looped_serving"
TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is smaller
_CHECKED_TOKENS = 32


def export_model(
    source: Path,
    out: Path,
    unroll: int | None = None,
    loops: int | None = None,
    scores: Path | None = None,
    trust_code: bool = False,
    allow_changed_code: bool = False,
) -> float:
    """Write the folder `out`. Returns the largest difference between its logits and the original's."""
    refuse_existing(out)
    original = open_model(source)
    config = original.config
    if unroll is None:
        loops = config.shape.loops if loops is None else check_loops(loops, "--loops")
    elif loops is None:
        loops = check_loops(unroll, "--unroll")
        check_unrollable(config)
    else:
        raise UserError("--loops: an unrolled export runs the loops that --unroll gives; leave one of them out")
    identity = identify_weights(original.weights)
    weights_sha256 = identity["weights_sha256"]
    vocabulary = open_vocabulary(original, for_chat=True) if (original.path / TOKENIZER).is_file() else None
    if vocabulary is None:
        warn(f"{original.path}: has no {TOKENIZER}, so the export has no tokenizer either")
    for key, value in flatten(config.options).items() if unroll is None else ():
        if is_location(str(value)):
            warn(f"model.options.{key}: is a path or URL, which the export's {CONFIG} has to keep for its plugin")
    model = load_model(original.path, "cpu", trust_code, allow_changed_code)
    check_unchanged(original.weights, identity)
    evaluation = find_scores(original, scores, model.changed_code)

    with new_folder(out) as folder:
        if unroll is None:
            _copy_code(folder, [Plugin.read(path) for path in original.plugin_files().values()])
            weights = export_weights(model)
            settings = _wrapper_config(model, loops, is_tied=HEAD not in weights) | what_import_needs(original, folder)
            _write_weights(folder, weights)
        else:
            settings = stock_config(config, loops)
            _write_weights(folder, stock_weights(model, loops))
        tokens = token_settings(vocabulary)
        # No pad_token_id in config.json: a stock model would stop training that token's embedding.
        settings |= tokens | {"max_position_embeddings": config.context_length}
        settings |= {"dtype": "float32", "torch_dtype": "float32", "looped_format_version": FORMAT_VERSION}
        write_json(folder / CONFIG, settings)
        padding = vocabulary.separator if vocabulary and vocabulary.eos_token else None
        write_json(folder / "generation_config.json", tokens | {"pad_token_id": padding})
        if vocabulary:
            export_vocabulary(folder, vocabulary, config.context_length)
        with _own_code(folder):
            if vocabulary:
                check_exported_vocabulary(folder, vocabulary)
            exported = _load(folder)
            difference = _check_logits(exported, model, loops)
            unservable = None if unroll else why_unservable(exported.model)
        if unservable:
            warn(f"vLLM cannot serve this export, and will refuse it, as {unservable}")
            write_json(folder / CONFIG, settings | {"unservable": unservable})
        card = model_card(
            out.resolve().name, original, vocabulary, weights_sha256, loops, unroll is not None, evaluation, unservable
        )
        write_text(folder / "README.md", card)
    return difference


def _wrapper_config(model: LoopedLM, loops: int, is_tied: bool) -> dict[str, Any]:
    config = model.config
    classes = {"AutoConfig": "LoopedConfig", "AutoModel": "LoopedModel", "AutoModelForCausalLM": "LoopedForCausalLM"}
    windows = [model.variant.attention_of(config, layer).window for layer in range(config.shape.physical_depth)]
    return {
        "architectures": ["LoopedForCausalLM"],
        "model_type": "looped",
        "auto_map": {auto: f"{WRAPPER}.{name}" for auto, name in classes.items()},
        "loops": loops,
        "looped": config.as_dict(),
        **{key: getattr(config, key) for key in SHARED_KEYS},
        "tie_word_embeddings": is_tied,
        "passes": as_run(config).passes or None,
        "windows": windows if any(windows) else None,
        "sliding_window": max(filter(None, windows), default=None),
    }


def _copy_code(folder: Path, plugins: Sequence[Plugin]) -> None:
    """Copy the model's files as they are, and the wrapper with its imports pointed at them."""
    wrapper = _with_relative_imports(WRAPPER) + "\n\n# Some of these files register parts when they are imported.\n"
    write_text(folder / f"{SERVING}.py", _with_relative_imports(SERVING))
    for path in sorted(Path(pipeline.model.__file__).parent.glob("[!_]*.py")):
        shutil.copyfile(path, folder / path.name)
        wrapper += f"from .{path.stem} import __name__ as _\n"
    if plugins:
        # Embed plugins as text: transformers refuses a file that imports Looped, and save_pretrained copies no folders.
        calls = "".join(f"\n\nrun_plugin({plugin.name!r}, {_literal(plugin.source)})\n" for plugin in plugins)
        write_text(folder / f"{PLUGINS}.py", _with_relative_imports(PLUGINS) + calls)
        wrapper += f"\n\nfrom .{PLUGINS} import run_plugin  # importing it runs them\n"
    write_text(folder / f"{WRAPPER}.py", wrapper)


def _with_relative_imports(module: str) -> str:
    text = Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
    return re.sub(r"^from pipeline\.(model|convert)\.", "from .", text, flags=re.MULTILINE)


def _literal(text: str) -> str:
    """A Python literal that still reads as the text does."""
    escaped = re.sub(r"\\|'(?='|\Z)", lambda found: "\\" + found[0], text)
    return f"'''\\\n{escaped}'''"


def _write_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    save_file({name: tensor.detach() for name, tensor in weights.items()}, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask


def _load(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    exported, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    if problems := {kind: sorted(names) for kind, names in report.items() if names}:
        raise UserError(f"transformers does not load the export as written ({problems}), so nothing was written")
    return exported


@torch.inference_mode()
def _check_logits(exported: Any, model: LoopedLM, loops: int) -> float:
    shape = (2, min(_CHECKED_TOKENS, model.config.context_length))
    input_ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    expected = model(input_ids, loops).logits
    if not expected.isfinite().all():
        raise UserError(f"the model's logits at {loops} loops are not finite, so nothing was written")
    difference = (exported(input_ids, use_cache=False).logits - expected).abs().max().item()
    allowed = TOLERANCE * max(expected.abs().max().item(), 1)
    if not difference <= allowed:
        raise UserError(
            f"the export's logits differ from the original's by {difference:.2g}, more than {allowed:.2g}, "
            "so nothing was written"
        )
    return difference


@contextmanager
def _own_code(folder: Path) -> Iterator[None]:
    """Load quietly, then remove the copy of the folder's code that transformers keeps in the user's cache."""
    from transformers.utils import HF_MODULES_CACHE, logging

    showed_progress = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except ValueError as error:  # the export's ModelError is another class than ours
        if blamed := blame_plugin(error):
            raise UserError(f"{blamed}. Nothing was written") from error
        raise
    finally:
        if showed_progress:
            logging.enable_progress_bar()
        shutil.rmtree(Path(HF_MODULES_CACHE, "transformers_modules", folder.name), ignore_errors=True)
