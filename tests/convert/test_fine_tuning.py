"""An export under the calls that fine-tuning scripts make. The oracle is a stock Qwen3 with the same weights."""

import re
import zlib
from collections import defaultdict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModel, DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments

from data_prep import Vocabulary
from looped_common.errors import UserError
from pipeline import load_model
from pipeline.model import ModelFolder
from pipeline.model.errors import ChangedCode
from tests.convert.samples import EOS, VOCAB_SIZE, byte_model, exported, load, looped, plugin_model, save
from tests.tiny import RECENT, SCHEMES, random_ids

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)
EXAMPLES = [{"input_ids": random_ids(1, 4 + seed, seed)[0].tolist()} for seed in range(8)]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """With one loop no weight is shared, so both take the same updates."""
    model, folder = byte_model(layout="1+1x1+1", tie_word_embeddings=False), tmp_path_factory.mktemp("twins")
    return exported(model, folder), exported(model, folder, "stock", unroll=1)


@pytest.fixture(scope="module")
def conditioned(tmp_path_factory):
    return exported(byte_model(**SCHEMES["i-h-adaln"]), tmp_path_factory.mktemp("conditioned"))


def train(model, folder, **options):
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True}
    arguments = TrainingArguments(folder, learning_rate=0.1, optim="sgd", report_to=[], save_steps=2, **options)
    trainer = Trainer(model, arguments, DataCollatorWithFlattening(), EXAMPLES, EXAMPLES)
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


def test_examples_packed_into_one_row_do_not_see_each_other(conditioned):
    model = load(conditioned)
    alone = torch.cat([model(torch.tensor([example["input_ids"]])).logits for example in EXAMPLES[:3]], dim=1)
    assert_close(model(**DataCollatorWithFlattening(return_flash_attn_kwargs=True)(EXAMPLES[:3])).logits, alone)


def test_trainer_makes_the_updates_of_a_stock_model_and_saves_what_loads(twins, tmp_path):
    ours, stock = (load(folder, use_cache=False) for folder in twins)
    losses = train(ours, tmp_path / "ours", activation_checkpointing=True)
    assert losses == pytest.approx(train(stock, tmp_path / "stock"), abs=1e-4)
    assert_close(load(tmp_path / "ours/checkpoint-2")(random_ids()).logits, stock(random_ids()).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lora_adapter_trains_saves_merges_and_generates(conditioned, dtype, tmp_path):
    ids, close = random_ids(), partial(assert_close, atol=1e-4 if dtype == torch.float32 else 0.2)
    model = get_peft_model(load(conditioned, dtype=dtype), LoraConfig("CAUSAL_LM", target_modules="all-linear"))
    before = model(input_ids=ids).logits
    train(model, tmp_path, activation_checkpointing=True)
    after = model(input_ids=ids).logits
    assert (after - before).abs().max() > 0.01
    again = PeftModel.from_pretrained(load(conditioned, dtype=dtype), tmp_path / "checkpoint-2")
    assert torch.equal(again.generate(input_ids=ids, max_new_tokens=1)[:, -1], after[:, -1].argmax(-1))
    close(again.merge_and_unload()(ids).logits, after)


def test_checkpointing_keeps_less_and_gives_the_same_gradients_under_dropout(conditioned):
    lora = LoraConfig("CAUSAL_LM", target_modules=["q_proj", "up_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = get_peft_model(load(conditioned), lora).train()

    def gradients():
        kept = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            loss = model(input_ids=random_ids(), labels=random_ids()).loss
        return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad]), sum(kept)

    plain, plain_size = gradients()
    model.activation_checkpointing_enable()
    recomputed, size = gradients()
    assert_close(recomputed, plain, atol=1e-6)
    assert size < plain_size / 2


def test_a_resized_vocabulary_is_saved_and_loaded(twins, conditioned, tmp_path):
    for folder in (twins[0], conditioned):
        model, ids = load(folder, dtype=torch.bfloat16), random_ids()
        before = model(ids).logits
        model.resize_token_embeddings(VOCAB_SIZE + 6, mean_resizing=False)
        assert_close(model(ids).logits[..., :VOCAB_SIZE], before, atol=0.05)
        model.save_pretrained(tmp_path / folder.parent.name)
        new = torch.tensor([[VOCAB_SIZE + 5, 3]])
        assert_close(load(tmp_path / folder.parent.name)(new).logits, model(new).logits, atol=0.05)


@pytest.fixture(scope="module")
def unrolled(tmp_path_factory):
    """BaseLoop, and the same model written out as six stock layers."""
    model, folder = byte_model(layout="2x3"), tmp_path_factory.mktemp("unrolled")
    return exported(model, folder), exported(model, folder, "stock", unroll=3)


@pytest.mark.parametrize("kind", ["bool", "float"])
@torch.no_grad()
def test_the_backbone_takes_embeddings_and_4d_masks_and_gives_a_stock_models_states(unrolled, kind):
    ours, stock = (AutoModel.from_pretrained(folder, trust_remote_code=True) for folder in unrolled)
    allowed = (random_ids(2 * 12, 12).view(2, 1, 12, 12) % 2 == 0) | torch.eye(12, dtype=torch.bool)
    mask = allowed if kind == "bool" else torch.where(allowed, torch.rand(12), torch.finfo(torch.float32).min)
    given = {"inputs_embeds": torch.randn(2, 12, 32), "attention_mask": mask, "output_hidden_states": True}
    found, expected = ours(**given), stock(**given)
    assert len(found.hidden_states) == 7
    assert_close((found.last_hidden_state, found.hidden_states), (expected.last_hidden_state, expected.hidden_states))


def test_prompt_tuning_trains_and_generates(conditioned):
    model = get_peft_model(load(conditioned), PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))
    (output := model(input_ids=random_ids(), labels=random_ids())).loss.backward()
    assert model.prompt_encoder["default"].embedding.weight.grad.any()
    new = model.generate(input_ids=random_ids(), attention_mask=torch.ones(2, 12), max_new_tokens=2)[:, -2]
    assert torch.equal(new, output.logits[:, -1].argmax(-1))
    with pytest.raises(ValueError, match="output_attentions"):
        load(conditioned)(random_ids(), output_attentions=True)


TEXTS = ["Loops are cheap.", "Depth is not.", "A b", "One more loop, please"]
DATA = {
    "SFT": [{"text": text} for text in TEXTS],
    "DPO": [{"prompt": "Say:", "chosen": a, "rejected": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)],
    "GRPO": [{"prompt": text} for text in TEXTS],
}


def trainer_for(method, folder, out, lora, **options):
    """TRL's defaults, which include gradient checkpointing, but in fp32 on a CPU."""
    import trl

    options |= {"use_cpu": True, "bf16": False, "max_steps": 2, "per_device_train_batch_size": 4, "report_to": []}
    more = {"peft_config": LoraConfig(task_type="CAUSAL_LM")} if lora else {}
    if method == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 4}
        more["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
    arguments = getattr(trl, f"{method}Config")(out, trust_remote_code=True, save_strategy="no", **options)
    return getattr(trl, f"{method}Trainer")(
        str(folder), args=arguments, train_dataset=Dataset.from_list(DATA[method]), **more
    )


class FirstGradients(TrainerCallback):
    gradients = None

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        named = ((name, each.grad) for name, each in model.named_parameters() if each.requires_grad)
        self.gradients = self.gradients or {name: gradient.clone() for name, gradient in named}


def shared_name(name):
    """What a parameter of either export is in the looped model. Stock layer i is a copy of core layer i mod 2."""
    name = re.sub(r"layers\.(\d+)", lambda found: f"core.{int(found[1]) % 2}", name)
    return re.sub(r"^.*model\.(looped\.)?", "", name)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("method", DATA)
def test_trl_gets_the_loss_of_the_unrolled_model_and_the_sum_of_its_gradients(unrolled, method, lora, tmp_path):
    losses, sums = [], []
    for folder in unrolled:
        trainer = trainer_for(method, folder, tmp_path, lora, max_grad_norm=0, logging_steps=1)
        for name, parameter in trainer.model.named_parameters():
            if "lora_" in name:  # the same A, and the same B that is not zero, in every copy
                seed = torch.Generator().manual_seed(zlib.crc32(shared_name(name).encode()))
                parameter.data = 0.1 * torch.randn(parameter.shape, generator=seed)
        trainer.add_callback(first := FirstGradients())
        trainer.train()
        assert trainer.model.is_activation_checkpointing and trainer.state.global_step == 2
        losses.append(trainer.state.log_history[0]["loss"])
        sums.append(defaultdict(float))
        for name, gradient in first.gradients.items():
            sums[-1][shared_name(name)] += gradient
        if method != "GRPO":
            row, end = trainer.train_dataset[0], trainer.processing_class.convert_tokens_to_ids(EOS)
            targets = trainer.data_collator([row])["labels"][0] if method == "SFT" else row["chosen_ids"]
            assert targets[-1] == end
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert_close(*map(dict, sums))
    assert all(gradient.any() for gradient in sums[0].values())


@pytest.mark.parametrize(("scheme", "lora"), [("dory", False), ("retrofit", True), ("plugins", False)])
def test_a_tuned_export_imports_again(scheme, lora, tmp_path):
    model = plugin_model(tmp_path) if scheme == "plugins" else byte_model(**RECENT[scheme])
    folder, ids = exported(model, tmp_path, trust_code=True), random_ids()
    trainer = trainer_for("SFT", folder, tmp_path / "tuning", lora, learning_rate=0.01, logging_steps=1)
    with torch.no_grad():  # TRL reads the head's weight without calling the head
        rows = trainer.data_collator(list(trainer.train_dataset))
        logits = model(rows["input_ids"]).logits[:, :-1]
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(
        F.cross_entropy(logits.mT, rows["labels"][:, 1:]).item(), abs=1e-4
    )

    tuned = trainer.model.eval()
    expected = {loops: tuned(input_ids=ids, loops=loops).logits for loops in (4, 7)}
    assert (expected[4] - model(ids).logits).abs().max() > 0.01
    if lora:
        trainer.save_model(tmp_path / "adapter")
        with pytest.raises(UserError, match="merge_and_unload"):
            looped("import", tmp_path / "adapter", tmp_path / "back")
    (tuned.merge_and_unload() if lora else tuned).save_pretrained(tmp_path / "tuned")
    trainer.processing_class.save_pretrained(tmp_path / "tuned")
    if scheme == "plugins":
        with pytest.raises(UserError, match="--trust-code"):
            looped("import", tmp_path / "tuned", tmp_path / "back")
    looped("import", tmp_path / "tuned", tmp_path / "back", *["--trust-code"] * (scheme == "plugins"))
    back = load_model(tmp_path / "back", trust_code=True)
    assert_close({loops: back(ids, loops).logits for loops in expected}, expected)
    assert Vocabulary.open(tmp_path / "back").hash == Vocabulary.open(tmp_path / "model").hash
    assert ModelFolder.open(tmp_path / "back").eos_token == EOS


def test_an_import_keeps_what_the_export_knew_and_refuses_code_that_computes_otherwise(tmp_path, monkeypatch):
    lineage = {"trained_on": [], "has_untrained_exit_gate": True, "recipe": {"data.mask_documents": True}}
    model = byte_model(variant="ouro", residual_scale="inverse_k")
    looped("export", save(model, tmp_path / "model", lineage), tmp_path / "export", "--loops", 6)
    assert "give --loops 6" in looped("import", tmp_path / "export", tmp_path / "back").output
    assert lineage.items() <= ModelFolder.open(tmp_path / "back").lineage.items()
    looped("import", tmp_path / "export", tmp_path / "deeper", "--layout", "1+2x6+1")
    assert_close(load_model(tmp_path / "deeper")(random_ids()).logits, model(random_ids(), 6).logits)

    code = (block := tmp_path / "export/block.py").read_text()
    block.write_text(code.replace("F.silu", "F.gelu"))
    with pytest.raises(ChangedCode, match=r"block\.py: was edited"):
        looped("import", tmp_path / "export", tmp_path / "edited")
    block.write_text(code, newline="\r\n")

    monkeypatch.setattr("pipeline.model.block.F.silu", F.gelu)
    with pytest.raises(ChangedCode, match="computes something else"):
        looped("import", tmp_path / "export", tmp_path / "edited")
    looped("import", tmp_path / "export", tmp_path / "edited", "--allow-changed-code")
