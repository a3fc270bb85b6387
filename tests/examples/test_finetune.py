"""`examples/finetune.py`, as its users run it."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from examples import finetune
from tests import jobs

TEXT = jobs.ROOT / "README.md"
STEPS, ROWS, LENGTH, RATE = 6, 4, 16, 3e-3

# Dies as it starts step 4, one step after a checkpoint.
KILLED = """
import signal
from examples import finetune

batch_at = finetune.batch_at
finetune.batch_at = lambda k, *x: signal.raise_signal(9) if k == 4 else batch_at(k, *x)
finetune.main()
"""


def losses_in(result):
    return {int(k): float(x) for k, x in re.findall(r"step (\d+): loss (\S+)", result.stdout)}


def eager_losses():
    model, tokenizer = finetune.random_llama()
    tokens, losses = finetune.tokens_in(TEXT, tokenizer, LENGTH), {}
    optimizer = torch.optim.AdamW(model.double().parameters(), RATE)
    for step in range(1, STEPS + 1):
        batch = finetune.batch_at(step, tokens, ROWS, LENGTH)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return losses


def test_a_killed_run_resumes_on_another_mesh(tmp_path):
    options = f"--steps {STEPS} --batch {ROWS} --length {LENGTH} --lr {RATE} --save-every 2"
    options = [TEXT, *options.split(), "--log-every", "1", "--out", tmp_path]
    first = jobs.run(jobs.under("mpirun", [*jobs.python(KILLED), *options, "--tp", "2"]))
    again = [sys.executable, finetune.__file__, *options, "--dp", "2", "--fully-shard"]
    second = jobs.run(jobs.under("mpirun", again))

    assert first.returncode != 0 and second.returncode == 0, second.stderr
    before, after = losses_in(first), losses_in(second)
    assert min(after) == 3 and "Resuming after step 2" in second.stdout
    assert before | after == pytest.approx(eager_losses(), abs=1e-3)
    assert [*finetune.checkpoints(tmp_path)] == [STEPS]
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with two texts, and in `run` a finished run of two steps on the first."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "a.txt").write_text("Plain text, line after line.\n" * 9)
    (folder / "b.txt").write_text("Quite another book.\n" * 9)
    run(f"{folder}/a.txt --steps 2 --out {folder}/run")
    return folder


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def run(command):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", f"finetune.py --length 8 --batch 2 {command}".split())
        finetune.main()


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(command, message):
    before = contents()
    with pytest.raises(SystemExit, match=message):
        run(command)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("a.txt --steps 3 --lr 5", "diverged"),  # by the last update, which no step's loss shows
        ("a.txt --steps 3 --lr 1e30", "gradient is not finite"),  # though the loss is ordinary
        ("b.txt --steps 2", "another text"),
        ("b.txt --steps 4", "another text"),
        ("a.txt --steps 1", "would train nothing"),
        ("a.txt --steps 2 --lr 1e-3", "would train nothing"),
        ("a.txt --steps 4 --model run/model", "overwrite its own input"),
        ("a.txt --steps 4 --model copy", "holds a run of a random Llama, not of .*copy"),
    ],
)
def test_a_run_is_not_lost_to_a_bad_one(command, message, project):
    shutil.copytree("run/model", "copy")
    assert_refused(f"{command} --out run", message)


def test_a_first_checkpoint_that_diverged_is_not_resumed(project):
    with pytest.raises(SystemExit, match="diverged"):
        run("a.txt --steps 4 --save-every 1 --lr 5 --out new")
    run("a.txt --steps 2 --out new")
    weights = [Path(x, "model/model.safetensors").read_bytes() for x in ("new", "run")]
    assert weights[0] == weights[1]


def test_the_best_checkpoint_outlives_worse_ones(project, monkeypatch):
    monkeypatch.setattr(finetune, "DIVERGED", float("inf"))
    Path("run/step-2", finetune.RECORD).unlink()
    best = contents("run/step-2")
    run("a.txt --steps 4 --save-every 1 --lr 5 --out run")
    run("a.txt --steps 5 --out run")
    assert sorted(finetune.checkpoints(Path("run"))) == [2, 5]
    assert best.items() <= contents("run/step-2").items()


def test_a_slow_decline_does_not_wear_the_best_checkpoint_away(tmp_path):
    options, losses = {"length": 8, "lr": 1}, {}
    for step in range(1, 6):
        (folder := tmp_path / f"step-{step}").mkdir()
        (folder / ".metadata").touch()
        losses[step] = 2 + step / 1000
        finetune.prune(tmp_path, losses, options)
    assert sorted(finetune.checkpoints(tmp_path)) == [1, 5]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_base_model_is_not_overwritten_through_links_to_its_files(link, project):
    shutil.copytree(Path("run/model").absolute(), "new/model", copy_function=link)
    assert_refused("a.txt --model run/model --out new", "overwrite its own input")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("a.txt --model new/model --out new", "own input"),
        ("a.txt --model alias/model --out run/../new", "own input"),
        ("a.txt --model new/model --out alias", "own input"),
        ("new/model/tokenizer_config.json --out new", "own input"),
        ("run/step-2/a.txt --out run", "own input"),
        ("run/started-from.txt --out run", "own input"),
        ("a.txt --out new", "would overwrite new/model"),
    ],
)
def test_what_lies_in_out_is_not_overwritten(command, message, project):
    shutil.copytree("run/model", "new/model")
    shutil.copy("a.txt", "run/step-2")
    os.symlink("new", "alias")
    assert_refused(command, message)


def test_inputs_may_lie_beside_the_checkpoints(project):
    os.rename("run/model", "base")
    shutil.copy("a.txt", "base")
    before = contents("base")
    for steps in (1, 2):
        run(f"base/a.txt --model base --out base --steps {steps}")
    assert before.items() < contents("base").items()


def test_the_same_command_only_writes_the_model_again(project, capsys):
    before = contents("run")
    shutil.rmtree("run/model")
    os.rename("a.txt", "moved.txt")
    run("moved.txt --steps 2 --out run")
    assert contents("run") == before and "nothing is trained" in capsys.readouterr().out


def test_a_checkpoint_without_a_record_resumes_whole(project):
    Path("run/step-2", finetune.RECORD).unlink()
    assert_refused("a.txt --steps 3 --lr 5 --out run", "diverged")
    for out in ("run", "unbroken"):
        run(f"a.txt --steps 4 --out {out}")
    assert sorted(contents("run/model").values()) == sorted(contents("unbroken/model").values())


@pytest.mark.parametrize("pattern", ["*.distcp", finetune.RECORD])
def test_a_damaged_checkpoint_is_named(pattern, project):
    next(Path("run/step-2").glob(pattern)).write_bytes(b"")
    assert_refused("a.txt --steps 4 --out run", "The checkpoint run/step-2 is damaged")


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="no tokenizer"):
        run(f"{TEXT} --model {tmp_path}")


def test_a_tokenizer_of_another_model_is_named(tmp_path):
    model, tokenizer = finetune.random_llama()
    model.resize_token_embeddings(64)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="the model has only 64 embeddings"):
        run(f"{TEXT} --model {tmp_path}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_as_editors_save_it(encoding, newline, tmp_path):
    (path := tmp_path / "text").write_text("é\na", encoding, newline=newline)
    tokenizer = transformers.ByT5Tokenizer()
    assert tokenizer.decode(finetune.tokens_in(path, tokenizer, 2)) == "é\na"


@pytest.mark.parametrize(
    ("data", "message"),
    [("long enough".encode("utf-16"), "not UTF-8"), (b"abc", "3 tokens"), (None, "cannot be read")],
)
def test_a_bad_text_is_named(data, message, tmp_path):
    if data:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        finetune.tokens_in(tmp_path / "text", transformers.ByT5Tokenizer(), 8)
