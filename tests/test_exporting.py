"""Weights that Treadle writes load in other libraries, and give the same outputs there."""

import io
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import treadle
from treadle import ConfigError, TreadleWarning
from treadle._cli import main
from treadle_checkpoint import Checkpoint
from treadle_checkpoint._export import export
from treadle_monitoring import TrainingDataMonitoring
from treadle_torch import StandardUpdater

# accelerate and PEFT are slow to import, so only the process that runs these tests does so.
pytestmark = pytest.mark.xdist_group("hugging face")
TOKENS = torch.arange(48).view(6, 8) % 11


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


class Distilling(nn.Module):
    def __init__(self, student, teacher):
        super().__init__()
        self.teacher, self.student = teacher, student

    def forward(self, input_ids, labels):
        return (self.student(input_ids).logits - self.teacher(input_ids).logits).square().mean()


def build(kind: str = "whole"):
    model = load("base").train()
    if kind.startswith("lora"):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
        model.model.model.norm.requires_grad_(kind == "lora and norm")
    elif kind in ("student", "both"):
        model = Distilling(model, language_model().requires_grad_(kind == "both"))
    updater = StandardUpdater(model, torch.optim.Adam(model.parameters(), 0.05))
    data = treadle.SerialIterator({"input_ids": TOKENS, "labels": TOKENS}, 3)
    return treadle.Trainer(updater, data, "2 epochs")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


def fine_tuned(folder, kind):
    language_model().save_pretrained("base")
    text = f'seed = 1\n[experiment]\nfactory = "{__name__}:build"\nkind = "{kind}"\n'
    (folder / "train.toml").write_text(f"{text}[plugins.checkpoint]\nfrozen = false\n")
    trainer = treadle.load_config("train.toml")
    trainer.run()
    return trainer.updater.model.eval()


def same_outputs(one, other):
    return torch.equal(one(TOKENS).logits, other(TOKENS).logits)


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def test_a_whole_model_loads_with_from_pretrained(folder):
    trained = fine_tuned(folder, "whole")
    export(["result", "new/model", "--pretrained", "train.toml"])
    assert same_outputs(load("new/model"), trained) and not same_outputs(load("base"), trained)
    assert [path.name for path in (folder / "new").iterdir()] == ["model"]
    with pytest.raises(ConfigError, match="base exists already"):
        export(["result", "base", "--pretrained", "train.toml"])


def test_an_adapter_loads_with_peft_and_holds_no_base(folder):
    import peft

    trained = fine_tuned(folder, "lora")
    (folder / "adapter").mkdir()
    export(["result", "adapter", "--pretrained", "train.toml"])
    assert same_outputs(peft.PeftModel.from_pretrained(load("base"), "adapter"), trained)
    assert not same_outputs(load("base"), trained)
    assert len(load_file("adapter/adapter_model.safetensors")) == 2


def test_trained_weights_that_an_adapter_leaves_out_are_named(folder):
    fine_tuned(folder, "lora and norm")
    with pytest.warns(TreadleWarning, match=r"lacks 1 of the weights .*model\.norm\.weight"):
        export(["result", "adapter", "--pretrained", "train.toml"])


@pytest.mark.parametrize(("kind", "place"), [("student", "out"), ("both", "out/main/student")])
def test_the_models_that_were_trained_are_found_inside_another(folder, kind, place):
    trained = fine_tuned(folder, kind)
    export(["result", "out", "--pretrained", "train.toml"])
    assert same_outputs(load(place), trained.student)
    assert (folder / "out/main/teacher").exists() == (kind == "both")


def small(*plugins, out="result", seed=0, buffer=None):
    treadle.seed(seed)
    model = nn.Sequential(nn.Linear(100, 100).requires_grad_(False), nn.Linear(100, 1))
    model.register_buffer("scales", buffer)
    updater = StandardUpdater(model, torch.optim.SGD(model[1].parameters(), 0.01), nn.MSELoss())
    data = [(torch.ones(2, 100), torch.ones(2, 1))]
    return treadle.Trainer(updater, data, "1 epoch", out=out, plugins=plugins)


def test_a_model_without_save_pretrained_is_refused(folder):
    small(Checkpoint()).run()
    (folder / "train.toml").write_text(f'[experiment]\nfactory = "{__name__}:small"\n')
    with pytest.raises(ConfigError, match="no module of this model has save_pretrained"):
        export(["result", "out", "--pretrained", "train.toml"])


@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith("float8_")])
def test_every_float8_type_loads_as_its_values(name):
    scales = torch.tensor([0.5, 1, 2]).to(getattr(torch, name))
    small(Checkpoint(), buffer=scales).run()
    export(["result", "w.safetensors"])
    assert load_file("w.safetensors")["scales"].float().tolist() == [0.5, 1, 2]
    again = small(Checkpoint(init_from="w.safetensors"), out="b", buffer=torch.ones(3))
    again.run()
    assert again.updater.model.scales.tolist() == [0.5, 1, 2]


def test_a_type_that_would_load_as_other_numbers_is_refused():
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(ConfigError, match="scales is float4_e2m1fn_x2, which a plain"):
        small(Checkpoint(save_separately=["model"]), buffer=packed).run()


def test_accelerate_loads_plain_weights():
    import accelerate

    (trainer := small(Checkpoint())).run()
    export(["result", "w.safetensors"])
    model = small(seed=1).updater.model
    accelerate.load_checkpoint_in_model(model, "w.safetensors")
    assert torch.equal(model[1].weight, trainer.updater.model[1].weight)


def test_frozen_false_holds_for_every_instance_that_does_not_say_otherwise(folder):
    trainer = small(TrainingDataMonitoring(), Checkpoint(frozen=False))
    trainer.extend(Checkpoint({"min": "main/loss"}), "best")
    trainer.extend(Checkpoint(frozen=True), "whole")
    trainer.run()
    files = folder.glob("result/checkpoints/*")
    whole = {f.name.split("-")[0]: "state/updater/model/0.weight" in load_file(f) for f in files}
    assert whole == {"checkpoint": False, "best": False, "whole": True}


def test_an_export_without_its_frozen_weights_loads_over_the_same_ones_only():
    (trained := small(Checkpoint(frozen=False))).run()
    with pytest.warns(TreadleWarning, match="lacks 2 of the model's 4 keys"):
        export(["result", "w.safetensors"])
    again = small(Checkpoint(init_from="w.safetensors"), out="b")
    again.updater.optimizer.param_groups[0]["lr"] = 0
    again.run()
    assert torch.equal(again.updater.model[1].weight, trained.updater.model[1].weight)
    with pytest.raises(ConfigError, match="Start from the same pretrained weights"):
        small(Checkpoint(init_from="w.safetensors"), out="c", seed=1).run()


def test_commands_escape_what_the_terminal_cannot_show(monkeypatch):
    small(Checkpoint(), out="学習").run()
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["inspect", "学習"]) == main(["export", "学習", "é.safetensors"]) == 0
    terminal.seek(0)
    assert terminal.read().count("\\u5b66\\u7fd2") == 3


def test_a_hugging_face_models_logits_are_its_outputs_with_labels_or_without(folder):
    trained = fine_tuned(folder, "lora")
    updater = StandardUpdater(trained.train(), torch.optim.SGD(trained.parameters()))
    for batch in ({"input_ids": TOKENS}, {"input_ids": TOKENS, "labels": TOKENS}):
        assert torch.equal(updater.predict(batch), trained(TOKENS).logits)


def test_a_metric_gets_a_hugging_face_models_logits_and_labels(folder):
    from torchmetrics.text import Perplexity

    from treadle_monitoring import Evaluator

    model, data = language_model(), [{"input_ids": TOKENS, "labels": TOKENS}]
    updater = StandardUpdater(model, torch.optim.SGD(model.parameters()))
    trainer = treadle.Trainer(updater, data, "1 epoch", eval_data={"validation": data})
    trainer.extend(Evaluator(metrics={"unshifted": Perplexity}))
    trainer.run()
    expected = nn.functional.cross_entropy(model(TOKENS).logits.mT, TOKENS).exp().item()
    assert trainer.log.last["validation/unshifted"] == pytest.approx(expected)
