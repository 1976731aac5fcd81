"""An export under the calls that fine-tuning scripts make. The oracle is a stock Qwen3 with the same weights."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from tests.convert.samples import VOCAB_SIZE, byte_model, exported, load
from tests.tiny import SCHEMES, random_ids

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


def test_what_is_not_supported_says_so(conditioned):
    model, ids = load(conditioned), random_ids()
    for message, call in {
        "inputs_embeds": lambda: get_peft_model(model, PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2))(ids),
        "output_hidden_states": lambda: load(conditioned, output_hidden_states=True)(ids),
        "attention_mask must be": lambda: model(ids, torch.ones(2, 1, 12, 12)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
