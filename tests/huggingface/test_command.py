"""`python -m distfuse plan`."""

import json
import re
import sys

import pytest
import torch
import transformers as hf

import distfuse as df
from distfuse.__main__ import main


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["distfuse", "plan", *map(str, arguments)])
        return main(), *capsys.readouterr()

    return command


def test_it_prints_a_layout_that_fits(command, tmp_path):
    """Only both GPUs together hold the weights, and one sequence cannot be shared out."""
    config = hf.LlamaConfig(num_hidden_layers=1, use_cache=False)
    stale = {"attn_implementation": "flash_attention_2", "architectures": ["MistralForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | stale))
    options = "--gpus", 2, "--batch", 1, "--sequence", 512, "--memory", 5
    status, out, err = command(tmp_path / "config.json", *options, "--svg", tmp_path / "step.svg")

    assert status == 0, err
    assert "LlamaForCausalLM of 464,531,456 parameters" in err
    assert "does not fit" not in out
    assert "<svg" in (tmp_path / "step.svg").read_text()
    exec(out, scope := {"df": df, "torch": torch})
    assert scope["mesh"].names == ("tp",)
    assert scope["layout"]["shardings"]["model.layers.*.mlp.up_proj.weight"] == scope[
        "mesh"
    ].sharding("tp", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no file .*config.json"),
        ("{", "not a valid JSON.* line 1 column 2"),
        ('\ufeff{"model_type": "llama"}', "UTF-8 BOM"),
        ('{"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}', "code of its own"),
        ('{"model_type": "lama"}', "model type `lama`"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "wav2vec2", "num_hidden_layers": 1}', "takes input_values"),
    ],
)
def test_a_bad_config_is_named(text, message, command, tmp_path):
    if text:
        (tmp_path / "config.json").write_text(text, encoding="utf-8")
    status, out, err = command(tmp_path, "--gpus", 8)
    assert (status, out) == (1, "")
    assert re.search(message, err), err


def test_a_bad_count_is_named(command, capsys):
    with pytest.raises(SystemExit):
        command("model", "--gpus", "0")
    assert "--gpus: '0' is not a whole number above 0" in capsys.readouterr().err
