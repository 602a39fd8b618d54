"""Loading, features, export and generation, against plain transformers and PEFT."""

import numpy as np
import peft
import pytest
import torch
import transformers

from fedpriv.data.rows import Rows
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Model
from fedpriv.training.features import Encoder
from fedpriv.training.task import flatten, unflatten
from fedpriv.training.tasks import load_exported, load_task
from tests.tiny_models import random_rows, save_tiny, tiny_config, tiny_model
from tests.training.reference import LABELS, assert_close, row_loss, tiny_task


def moved(task):
    start = task.initial_parameters()
    noise = np.random.default_rng(0).normal(0, 0.1, task.engine.size).astype(np.float32)
    return unflatten(flatten(start) + noise, start)


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("bert", "classification"),
        ("distilbert", "classification"),
        ("modernbert", "classification"),
        ("llama", "classification"),
        ("gpt2", "causal-lm"),
    ],
)
def test_an_export_gives_the_same_losses_in_plain_libraries(tmp_path, architecture, kind, tune):
    base, folder = tmp_path / "base", tmp_path / "out"
    task = tiny_task(base, architecture, kind, tune, double=False)
    parameters, rows = moved(task), random_rows(5)
    predictions = task.predict(parameters, task.prepare(rows))
    start = flatten(task.initial_parameters())
    task.export(parameters, folder)
    assert np.array_equal(flatten(task.initial_parameters()), start)

    models = [task.auto_class.from_pretrained(folder)]
    if tune == "lora":
        stock = task.auto_class.from_pretrained(base)
        models.append(peft.PeftModel.from_pretrained(stock, folder / "adapter").eval())
    for model in models:
        with torch.no_grad():
            losses = [row_loss(model, rows, i) for i in range(len(rows))]
        assert_close(losses, predictions.loss / predictions.targets, 1e-5)
    exported = load_exported(folder)
    again = exported.task.predict(exported.parameters, exported.task.prepare(rows))
    assert_close(again.loss, predictions.loss, 1e-5)
    assert (exported.kind, exported.labels) == (kind, () if kind == "causal-lm" else LABELS)
    assert exported.tokenizer.decode(exported.tokenizer("é!").input_ids, True) == "é!"
    for file in folder.rglob("*.*"):
        assert file.suffix in (".json", ".safetensors")
        assert str(tmp_path).encode() not in file.read_bytes()


def test_an_adapter_carries_the_layers_that_the_checkpoint_lacked(tmp_path):
    base = save_tiny(tmp_path / "base")
    transformers.BertModel.from_pretrained(base, add_pooling_layer=False).save_pretrained(base)
    task = load_task(Model(name=str(base), tune="lora"), LABELS, seed=3)
    parameters, rows = moved(task), random_rows(3)
    task.export(parameters, tmp_path / "out")
    model = peft.PeftModel.from_pretrained(
        task.auto_class.from_pretrained(base), tmp_path / "out/adapter"
    )
    with torch.no_grad():
        losses = [row_loss(model.eval(), rows, i) for i in range(len(rows))]
    assert_close(losses, task.predict(parameters, task.prepare(rows)).loss, 1e-5)


def test_a_decoder_with_no_padding_token_classifies_batches_after_export(tmp_path):
    task = tiny_task(tmp_path / "base", "gpt2", double=False, config={"pad_token_id": None})
    task.export(moved(task), tmp_path / "out")
    model = task.auto_class.from_pretrained(tmp_path / "out")
    ids = torch.tensor([[5, 6, 7], [8, 2, 2]])
    with torch.no_grad():
        expected = model(input_ids=ids, attention_mask=ids != 2).logits.softmax(1)
    predictions = task.predict(moved(task), task.prepare(Rows.of([[5, 6, 7], [8]])))
    assert_close(predictions.probabilities, expected, 1e-5)


def test_first_weights_follow_the_seed_alone_and_are_float32(tmp_path):
    tiny_model("bert", None).to(torch.bfloat16).save_pretrained(tmp_path)
    model, starts = Model(name=str(tmp_path), tune="lora"), []
    for seed in (1, 1, 2):
        torch.rand(1)
        state = torch.get_rng_state()
        task = load_task(model, LABELS, seed=seed)
        assert torch.equal(state, torch.get_rng_state())
        assert {parameter.dtype for parameter in task.module.parameters()} == {torch.float32}
        starts.append(flatten(task.initial_parameters()))
    assert np.array_equal(starts[0], starts[1])
    assert not np.array_equal(starts[0], starts[2])


def test_parameters_are_matched_by_name(tmp_path):
    task = tiny_task(tmp_path, "bert", double=False)
    parameters = moved(task)
    assert torch.equal(task.flat(dict(reversed(parameters.items()))), task.flat(parameters))
    name, value = parameters.popitem()
    for wrong in (parameters, {**parameters, name: value[:1]}):
        with pytest.raises(FedprivError, match=name):
            task.flat(wrong)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune": "lora", "lora_targets": ["query", "vlaue"]}, "vlaue.*key, query, value"),
        ({"tune": "lora", "lora_targets": ["attention"]}, "lora_targets does not suit"),
        ({"tune": "full", "task": "causal-lm"}, "both directions"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(tmp_path, settings, message):
    with pytest.raises(FedprivError, match=message):
        load_task(Model(name=str(save_tiny(tmp_path)), **settings), LABELS, seed=0)


def test_pickled_weights_damaged_weights_and_a_models_own_code_are_refused(tmp_path):
    model, weights = (
        Model(name=str(save_tiny(tmp_path)), tune="full"),
        tmp_path / "model.safetensors",
    )
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    with pytest.raises(FedprivError, match="Cannot load"):
        load_task(model, LABELS, seed=0)
    weights.unlink()
    torch.save(tiny_model("bert", None).state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FedprivError, match="Pickled weights"):
        load_task(model, LABELS, seed=0)
    weights.write_bytes(whole)
    (tmp_path / "own.py").write_text("raise SystemExit('the code ran')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(FedprivError, match="custom code"):
        load_task(model, LABELS, seed=0)


def test_an_adapter_on_tied_embeddings_is_refused(tmp_path):
    with pytest.raises(FedprivError, match="both the embedding and the output layer"):
        tiny_task(tmp_path, "gpt2", "causal-lm", lora_targets=["c_attn", "lm_head"])


@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 8}])
def test_a_checkpoint_that_lacks_part_of_the_body_is_refused(tmp_path, change):
    tiny_config("bert", **change).save_pretrained(save_tiny(tmp_path))
    with pytest.raises(FedprivError, match="would start from random values"):
        load_task(Model(name=str(tmp_path), tune="full"), LABELS, seed=0)


def test_an_encoder_decoder_is_refused(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    transformers.T5Model(config).save_pretrained(tmp_path)
    with pytest.raises(FedprivError, match="encoder-decoder"):
        Encoder(str(tmp_path))


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(FedprivError, match="not a model that fedpriv exported"):
        load_exported(tmp_path)


@pytest.mark.parametrize("weights", [None, (0.3, 0.7)])
@pytest.mark.parametrize("architecture", ["bert", "albert", "modernbert", "qwen2", "mpnet"])
def test_pooled_features_are_those_of_the_stock_model(tmp_path, architecture, weights):
    encoder = Encoder(str(save_tiny(tmp_path, architecture)))
    stock = transformers.AutoModel.from_pretrained(tmp_path)
    texts = [[5, 6, 7, 8, 9, 10, 11], [], [9], [4, 4, 5]]
    expected = np.zeros((4, 16))
    for i in (0, 2, 3):
        with torch.no_grad():
            output = stock(input_ids=torch.tensor([texts[i]]), output_hidden_states=True)
        hidden = (0.3 * output.hidden_states[-2] + 0.7 * output[0] if weights else output[0])[0]
        expected[i] = hidden.mean(0)
    assert_close(encoder.pooled_features(Rows.of(texts), weights), expected, 1e-5)


def test_prompts_in_a_batch_are_continued_as_each_would_be_alone(tmp_path):
    task = tiny_task(tmp_path / "base", "gpt2", "causal-lm", double=False)
    task.export(moved(task), tmp_path / "out")
    exported, stock = (
        load_exported(tmp_path / "out"),
        task.auto_class.from_pretrained(tmp_path / "out"),
    )
    prompts = ["a", "a longer prompt", "", "far too long " * 20]
    texts = exported.generate(prompts, 6)
    for prompt, text in zip(prompts, texts, strict=True):
        ids = torch.tensor([exported.tokenizer(prompt).input_ids[-124:] or [1]])
        written = stock.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert text == exported.tokenizer.decode(written, skip_special_tokens=True)
    sampled = [exported.generate(prompts, 6, temperature=1.0, seed=seed) for seed in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]
    with pytest.raises(FedprivError, match="1 to 129 tokens"):
        exported.generate(prompts, 130)
