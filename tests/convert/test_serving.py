"""An export under an engine. The tests with real vLLM run where LOOPED_TEST_VLLM names a Python that has it."""

import json
import os
import subprocess
import urllib.request
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel

from pipeline import load_model
from pipeline.model.registry import load_plugin
from pipeline.runtime.devices import free_port
from tests import ideas
from tests.cluster.private_slurm import wait_until
from tests.convert.samples import EXAMPLES, byte_model, exported, load, looped, plugin_model
from tests.templates import turns, write_tokenizer
from tests.tiny import FIELD, RECENT, SCHEMES, random_ids
from tests.together.projects import train
from tests.together.test_chat import SIZES, conversations, pack

MODELS = SCHEMES | FIELD | RECENT
SERVED = {"head_dim": 32, "max_position_embeddings": 256}  # vLLM has no kernel for narrower heads
UNSERVABLE = {
    "mixes positions": """
@VARIANTS.add("idea")
class Idea(Variant):
    def loop(self, x, state, core):
        return core(x + x.cumsum(1) / 9)
""",
    "how many there are": """
import torch

@VARIANTS.add("idea")
class Idea(Variant):
    def __init__(self, config):
        super().__init__(config)
        self.shut = torch.nn.Parameter(torch.zeros(()))

    def loop(self, x, state, core):
        return core(x + self.shut * x.cumsum(1) * state.loop)
""",
    "other windows": """
class Far(Block):
    def forward(self, x, inputs, modulation):
        return super().forward(x, inputs._replace(window=None) if inputs.loop else inputs, modulation)

@VARIANTS.add("idea")
class Idea(Variant):
    block = Far

    @classmethod
    def attention_of(cls, config, layer):
        return LayerAttention(16, 1e4)
""",
    "exactly once": """
class Twice(Block):
    def forward(self, x, inputs, modulation):
        return super().forward(super().forward(x, inputs, modulation), inputs, modulation)

@VARIANTS.add("idea")
class Idea(Variant):
    block = Twice
""",
    "windows of different sizes": """
@VARIANTS.add("idea")
class Idea(Variant):
    @classmethod
    def attention_of(cls, config, layer):
        return LayerAttention(2 + layer, 1e4)
""",
}
HOOK = """
from pipeline.extend import *

@EXTENSIONS.add("doubled")
class Doubled(Extension):
    def attach(self, model):
        model.core[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
"""


def model_of(name, folder, **more):
    folder.mkdir(exist_ok=True)
    if name == "plugins":
        return plugin_model(folder, **more)
    if name == "carry":
        return byte_model(variant="depth_attention", plugins=[load_plugin(EXAMPLES / "depth_attention.py")], **more)
    if name == "hook":
        (folder / "idea.py").write_text(HOOK)
        return byte_model(doubled=True, plugins=[load_plugin(folder / "idea.py")], **more)
    if name in MODELS:
        return byte_model(**MODELS[name] | more)
    (folder / "idea.py").write_text(
        ideas.UNEVEN if name == "uneven" else f"from pipeline.extend import *{UNSERVABLE[name]}"
    )
    return byte_model(
        variant="uneven" if name == "uneven" else "idea", plugins=[load_plugin(folder / "idea.py")], **more
    )


class PagedAttention:
    """As vLLM: all requests lie in one row, each module has one cache, and its window comes from the config."""

    def __init__(self):
        self.requests, self.cache = None, defaultdict(list)

    def __call__(self, module, q, k, v, mask, scaling, **_):
        config, outputs = module.config, []
        window = config.sliding_window if config.layer_types[module.layer_idx] == "sliding_attention" else 10**6
        for at, request in enumerate(self.requests):
            (kept := self.cache[module.layer_idx, request]).append((k[:, :, at], v[:, :, at]))
            keys, values = (torch.stack(each, 2) for each in zip(*kept[-window:], strict=True))
            outputs.append(
                F.scaled_dot_product_attention(q[:, :, at, None], keys, values, scale=scaling, enable_gqa=True)
            )
        return torch.cat(outputs).reshape(len(self.requests), -1), None


def as_vllm_builds_it(folder, loops):
    """The backbone under the name `vllm`, with every nn.Linear replaced by a plain one."""
    AttentionInterface.register("vllm", engine := PagedAttention())
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    config.update({"loops": loops, "_attn_implementation": "vllm"})
    backbone = AutoModel.from_config(config, trust_remote_code=True).eval()
    backbone.load_state_dict(AutoModel.from_pretrained(folder, trust_remote_code=True).state_dict())
    for name, module in list(backbone.named_modules()):
        if isinstance(module, nn.Linear):
            backbone.set_submodule(name, plain := nn.Linear(1, 1))
            plain.weight, plain.bias = module.weight, module.bias
    return backbone, engine


KINDS = [
    "i-h-lg",
    "i-h-adaln",
    "noise",
    "loopformer",
    "huginn",
    "ouro",
    "parcae",
    *RECENT,
    "plugins",
    "carry",
    "uneven",
    "hook",
]


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_requests_in_one_row_get_loopeds_own_logits(name, tmp_path):
    model, ids = model_of(name, tmp_path), random_ids(2, 9)
    folder = exported(model, tmp_path, trust_code=True)
    backbone, engine = as_vllm_builds_it(folder, loops=6)
    head, expected = load(folder).lm_head.weight, model(ids, 6).logits
    for places in ([(0, range(5)), (1, range(2))], [(1, range(2, 9)), (0, range(5, 6))], [(0, range(6, 7))]):
        engine.requests, positions = zip(*((row, at) for row, span in places for at in span), strict=True)
        tokens = {"input_ids": ids[engine.requests, positions][None], "position_ids": torch.tensor([positions])}
        (hidden,) = backbone(**tokens, use_cache=False, return_dict=False)
        torch.testing.assert_close(hidden[0] @ head.T, expected[engine.requests, positions], atol=1e-4, rtol=0)
    assert {layer for layer, _ in engine.cache} == set(range(backbone.config.num_hidden_layers))
    assert not [*backbone.layers.parameters()]


@pytest.mark.parametrize("name", ["i-h-lg", "loopformer", "huginn", "experts", "dory", "lanes"])
@torch.no_grad()
def test_the_backbone_compiles_to_one_graph_in_bf16(name, tmp_path):
    backbone, _ = as_vllm_builds_it(exported(model_of(name, tmp_path), tmp_path), loops=3)
    AttentionInterface.register("vllm", lambda module, q, *_, **__: (q.transpose(1, 2).flatten(0, 1), None))
    given = {"input_ids": random_ids(1), "position_ids": random_ids(1), "use_cache": False, "return_dict": False}
    (expected,) = backbone.bfloat16()(**given)
    (found,) = torch.compile(backbone, backend="eager", fullgraph=True)(**given)
    assert found.dtype == torch.bfloat16 and torch.equal(found, expected)


@pytest.mark.parametrize("reason", UNSERVABLE)
def test_what_an_engine_would_get_wrong_is_said_at_export_and_refused_there(reason, tmp_path, capsys):
    model = model_of(reason, tmp_path)
    for parameter in model.variant.parameters():
        nn.init.zeros_(parameter)
    folder = exported(model, tmp_path, loops=1, trust_code=True)
    assert reason in capsys.readouterr().err and "vLLM cannot serve it" in (folder / "README.md").read_text()
    with pytest.raises(ValueError, match=reason):
        as_vllm_builds_it(folder, 4)
    torch.testing.assert_close(load(folder)(random_ids(), use_cache=False).logits, model(random_ids(), 1).logits)


@torch.no_grad()
def test_an_attention_function_that_asks_for_masks_gets_windows_and_packed_examples_in_them(tmp_path):
    model, ids = byte_model(sliding_window=4), random_ids(2, 6)
    AttentionInterface.register("watched", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("watched", AttentionMaskInterface()["sdpa"])
    watched = load(exported(model, tmp_path), attn_implementation="watched")
    found = watched(ids.view(1, -1), position_ids=torch.arange(6).repeat(1, 2)).logits
    torch.testing.assert_close(found.view(2, 6, -1), model(ids).logits, atol=1e-4, rtol=0)


@pytest.fixture
def vllm(tmp_path):
    """The command and the environment of the Python that has vLLM."""
    if not (python := os.environ.get("LOOPED_TEST_VLLM")):
        pytest.skip("LOOPED_TEST_VLLM is not set")
    settings = "NO_USAGE_STATS=1 HOST_IP=127.0.0.1 CPU_KVCACHE_SPACE=1 CPU_OMP_THREADS_BIND=nobind"
    environment = os.environ | dict(f"VLLM_{each}".split("=") for each in settings.split())
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "HF_MODULES_CACHE": str(tmp_path / "modules"), "PYTHONPATH": ""}
    return python, environment | {"PATH": f"{Path(python).parent}:{os.environ['PATH']}"}


def serve(vllm, folder, cases):
    """Each case's requests or, if vLLM refuses it, the error."""
    (path := folder / "cases.json").write_text(json.dumps(cases, default=str))
    environment = vllm[1] | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    subprocess.run([vllm[0], "-I", Path(__file__).with_name("in_vllm.py"), path], env=environment, check=True)
    return json.loads(path.read_text())


@torch.no_grad()
def largest_error(requests, model, loops):
    assert isinstance(requests, list), requests
    errors = []
    for request in requests:
        ids, found = torch.tensor(request["ids"]), torch.tensor(request["logprobs"])
        logprobs = model(ids[None, :-1], loops=loops).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        errors.append((found - logprobs[-len(found) :]).abs().max().item())
    return max(errors)


PROMPTS = [random_ids(1, length, seed=length)[0].tolist() for length in (140, 3, 50)]


def test_vllm_gives_loopeds_log_probabilities_for_every_kind_of_model(vllm, tmp_path):
    names = [*MODELS, "plugins", "carry", "uneven", "hook", "mixes positions"]
    models = {name: model_of(name, tmp_path / name, **SERVED) for name in names}
    folders = {name: exported(model, tmp_path / name, trust_code=True) for name, model in models.items()}
    cases = [(name, 6 if at % 2 else 4, {}) for at, name in enumerate(names)]
    cases += [(name, 4, {"dtype": "bfloat16"}) for name in ("i-h-adaln", "dory", "experts", "plugins")]
    cases += [("i-h-lg", 3, {"enforce_eager": False})]
    given = [
        {"folder": folders[name], "prompts": PROMPTS, "options": options | {"hf_overrides": {"loops": loops}}}
        for name, loops, options in cases
    ]
    for (name, loops, options), requests in zip(cases, serve(vllm, tmp_path, given), strict=True):
        if name in UNSERVABLE:
            assert name in requests
            continue
        error = largest_error(requests, models[name], loops)
        print(name, loops, options, f"{error:.2g}")
        assert error < (0.1 if "dtype" in options else 1e-3), name
        assert requests[len(PROMPTS)]["cached"], "the long prompt's prefix was reused"


def test_vllm_serves_what_trl_tuned_at_two_loop_counts_as_looped_imports_it(vllm, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = model_of("i-h-lg", tmp_path, **SERVED)
    settings = {"max_steps": 3, "learning_rate": 0.02, "use_cpu": True, "bf16": False, "report_to": []}
    trainer = SFTTrainer(
        str(exported(model, tmp_path)),
        args=SFTConfig(str(tmp_path / "tuning"), trust_remote_code=True, **settings),
        train_dataset=Dataset.from_dict({"text": ["one two three"] * 8}),
    )
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    looped("import", tmp_path / "tuned", tmp_path / "back")
    cases = [
        {"folder": tmp_path / "tuned", "prompts": PROMPTS, "options": {"hf_overrides": {"loops": r}}} for r in (2, 6)
    ]
    for loops, requests in zip((2, 6), serve(vllm, tmp_path, cases), strict=True):
        assert largest_error(requests, load_model(tmp_path / "back"), loops) < 1e-3
        assert largest_error(requests, load(tmp_path / "tuned"), loops) < 1e-3
        assert largest_error(requests, model, loops) > 0.1


def test_a_chat_model_answers_through_vllms_endpoint_and_stops(vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = pack("chats", conversations(), write_tokenizer(Path("tokenizer"), "tags"), "messages_column=messages")
    settings = {"train.steps": 150, "optim.lr": 0.02, "data.mask_documents": True, "model.head_dim": 32}
    looped("export", train(data, "chat", **SIZES, **settings), "export")
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [vllm[0], "-m", "vllm.entrypoints.openai.api_server", "--model=export", "--trust-remote-code"]

    def is_up():
        assert server.poll() is None
        with suppress(OSError):
            return urllib.request.urlopen(f"{address}/health").status == 200

    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], env=vllm[1]) as server:
        try:
            wait_until(is_up, seconds=300)
            body = json.dumps({"messages": turns("dog?"), "temperature": 0}).encode()
            request = urllib.request.Request(
                f"{address}/v1/chat/completions", body, {"Content-Type": "application/json"}
            )
            (choice,) = json.load(urllib.request.urlopen(request))["choices"]
        finally:
            server.terminate()
    assert (choice["message"]["content"].strip(), choice["finish_reason"]) == ("woof", "stop")
