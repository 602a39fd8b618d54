import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from fedpriv.data.tokenising import load_tokenizer
from fedpriv.experiment.settings import Model
from fedpriv.training.adapters import add_adapters
from fedpriv.training.head_features import ORDINARY_TEXTS
from fedpriv.training.last_layer import SPREAD, fold_last_layer, standardise_last_layer
from fedpriv.training.pretrained import load_with_new_names
from tests.tiny_models import save_tiny


def adapted_classifier(folder, architecture):
    name = str(save_tiny(folder, architecture))
    model, new = load_with_new_names(AutoModelForSequenceClassification, name, num_labels=3)
    return add_adapters(model, Model(name=name, tune="lora"), new).eval(), name


def logits(model, name):
    tokenizer = load_tokenizer(name)
    longest = min(64, tokenizer.model_max_length)
    texts = tokenizer(list(ORDINARY_TEXTS), truncation=True, max_length=longest).input_ids
    with torch.no_grad():
        return torch.cat([model(input_ids=torch.tensor([ids])).logits for ids in texts])


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta", "gpt2"])
def test_standardising_and_folding_change_no_prediction(architecture, tmp_path):
    model, name = adapted_classifier(tmp_path, architecture)
    before = logits(model, name)
    standardise_last_layer(model, name, freeze_hidden=False)
    np.testing.assert_allclose(logits(model, name), before, atol=1e-5)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter) * parameter.requires_grad
    trained = logits(model, name)
    fold_last_layer(model)
    assert not any(layer._forward_pre_hooks for layer in model.modules())
    np.testing.assert_allclose(logits(model, name), trained, atol=1e-3)


def test_ordinary_text_reaches_the_layer_centred_and_with_the_set_spread(tmp_path):
    model, name = adapted_classifier(tmp_path, "distilbert")
    standardise_last_layer(model, name, freeze_hidden=True)
    seen = []
    model.classifier.modules_to_save["default"].register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0])
    )
    logits(model, name)
    assert torch.cat(seen).norm(dim=1).mean() == pytest.approx(SPREAD, rel=0.05)
    assert torch.cat(seen).mean(0).norm() < 0.1 * SPREAD
    trained = [path for path, parameter in model.named_parameters() if parameter.requires_grad]
    assert not any("pre_classifier" in path for path in trained)
