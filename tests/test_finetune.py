"""`examples/finetune.py`, as its users run it."""

import re
import sys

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
    model, tokenizer = finetune.load(None)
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


def test_a_checkpoint_is_not_lost_to_a_bad_run(tmp_path):
    command = [sys.executable, finetune.__file__, TEXT, "--length", "8", "--out", tmp_path]
    diverged = jobs.run([*command, "--lr", "1e30", "--save-every", "1"])
    assert "gradient is not finite" in diverged.stderr
    (folder,) = finetune.checkpoints(tmp_path).values()
    with pytest.raises(SystemExit, match="holds a run of a random Llama, not of gpt2"):
        finetune.check_out(tmp_path, "gpt2")
    next(folder.glob("*.distcp")).write_bytes(b"")
    assert f"The checkpoint {folder} is damaged" in jobs.run(command).stderr


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        finetune.load(str(tmp_path))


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
