"""Fine-tunes a Hugging Face causal language model on a text file, on a mesh of ranks.

launch/mpirun.sh -np 4 python examples/finetune.py book.txt --model openai-community/gpt2 \\
    --dp 2 --tp 2 --out run

The same command resumes from the checkpoint in --out, also with another --dp, --tp or --pp.
It needs the extra `huggingface`: pip install '.[huggingface]'.
"""

import argparse
import hashlib
import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from tqdm import tqdm

import distfuse as df
import distfuse.huggingface as dh

# Checkpoints are compared by their loss on a few fixed batches, in nats per token.
FIXED_BATCHES = 4
DIVERGED = 1.0  # after such a rise, the run stops without saving

# This script writes the first into --out, and the second into each checkpoint.
STARTED_FROM, RECORD = "started-from.txt", "record.json"


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def rate(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def parse_arguments(ranks: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", help="a name or a folder (default: a small random Llama that reads bytes)")
    add("--dp", type=positive, help="ranks that split the batch (default: all that are left)")
    add("--tp", type=positive, default=1, help="ranks that split the weights (default: 1)")
    add("--pp", type=positive, default=1, help="ranks that split the layers (default: 1)")
    add("--microbatches", type=positive, default=1, help="parts of a batch (default: 1)")
    add("--fully-shard", action="store_true", help="also shard the weights over --dp (FSDP)")
    add("--steps", type=positive, default=100)
    add("--batch", type=positive, default=8, help="sequences in a step, over all ranks")
    add("--length", type=positive, default=128, help="tokens in a sequence")
    add("--lr", type=rate, default=5e-5)
    add("--bf16", action="store_true", help="compute under autocast; the weights stay float32")
    add("--no-dropout", action="store_true")
    add("--out", type=Path, help="a folder for checkpoints and the finished model")
    add("--save-every", type=positive, default=50, metavar="STEPS")
    add("--log-every", type=positive, default=10, metavar="STEPS")
    arguments = parser.parse_args()
    arguments.dp = arguments.dp or max(ranks // (arguments.tp * arguments.pp), 1)
    if (needed := arguments.pp * arguments.dp * arguments.tp) != ranks:
        sizes = f"--dp {arguments.dp} --tp {arguments.tp}" + f" --pp {arguments.pp}" * (
            arguments.pp > 1
        )
        parser.error(f"{sizes} needs {needed} ranks, not {ranks}")
    return arguments


def random_llama() -> tuple[Any, Any]:
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **heads)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config), tokenizer


def load(name: str | None, mesh: df.DeviceMesh, **options: Any) -> tuple[Any, Any]:
    """Returns the parallelised model and its tokenizer."""
    if not name:
        model, tokenizer = random_llama()
        model.to(df.Communicator.instance().device)
        layout = dh.shardings(model, mesh)
        return df.parallelize(model, **layout, **options), tokenizer
    options |= {"model_class": transformers.AutoModelForCausalLM, "dtype": torch.float32}
    model = dh.from_pretrained(name, mesh, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # a folder without one gives this
        raise ValueError("it has no tokenizer.")
    return model, tokenizer


def tokens_in(path: Path, tokenizer: Any, length: int) -> torch.Tensor:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"{path} cannot be read: {error.strerror}.")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < length:
        sys.exit(f"{path} has {len(tokens)} tokens, fewer than --length {length}.")
    return torch.tensor(tokens)


def batch_at(step: int, tokens: torch.Tensor, rows: int, length: int) -> torch.Tensor:
    """The batch and the dropout seed depend on the step alone, so a resumed run draws the same."""
    torch.manual_seed(step)
    windows = tokens.unfold(0, length, 1)
    return windows[torch.randint(len(windows), (rows,))]


def checkpoints(out: Path) -> dict[int, Path]:
    """Returns the complete checkpoints by step: those with metadata, which is written last."""
    folders = (file.parent for file in out.glob("step-*/.metadata"))
    return {int(step): f for f in folders if (step := f.name.removeprefix("step-")).isdecimal()}


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def record_of(checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's text digest, options and loss. Older checkpoints have no record."""
    try:
        return json.loads((checkpoint / RECORD).read_text("utf-8"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        sys.exit(f"The checkpoint {checkpoint} is damaged: {error}")


def check_inputs(out: Path, text: Path, name: str | None) -> None:
    """A run must not overwrite or delete what it reads, by whatever path or link that is named."""
    places = [out / "model", out / STARTED_FROM, *out.glob("step-*")]
    written = [x for place in places for x in (place, *place.rglob("*")) if x.exists()]
    inputs = [text]
    if name and Path(name).is_dir():
        inputs += [x for x in Path(name).iterdir() if x.is_file() and x.name != STARTED_FROM]
    for path in inputs:
        if any(map(path.samefile, written)):
            sys.exit(f"A run in {out} would overwrite its own input {path}. Choose another --out.")


def check_out(out: Path, name: str | None) -> None:
    """A run must not replace another model's checkpoint, or a model that it did not make."""
    note, model, name = out / STARTED_FROM, out / "model", name or "a random Llama"
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    out.mkdir(parents=True, exist_ok=True)
    holds_a_model = model.exists() and any(model.iterdir())
    if checkpoints(out):
        if (earlier := note.read_text("utf-8")) != name:
            sys.exit(f"{out} holds a run of {earlier}, not of {name}. Choose another --out.")
    elif holds_a_model:
        sys.exit(f"A new run in {out} would overwrite {model}. Choose another --out.")
    elif df.Communicator.instance().rank() == 0:
        note.write_text(name, "utf-8")


def check_resumable(out: Path, record: dict[str, Any], steps: int) -> None:
    """A run must not pass off the checkpoint's steps as those of another text or command."""
    if not (found := checkpoints(out)):
        return
    done = max(found)
    earlier = record | record_of(found[done])
    if earlier["text"] != record["text"]:
        sys.exit(
            f"{out} holds a run on another text. Choose another --out. To go on from that run's "
            f"finished model, add --model {out / 'model'}."
        )
    if done > steps or (done == steps and earlier["options"] != record["options"]):
        sys.exit(
            f"{out} holds step {done} of another command, so --steps {steps} would train nothing. "
            "Raise --steps, or choose another --out."
        )


def check_progress(step: int, losses: dict[int, float], norm: float) -> None:
    """Weights that overflow can give an ordinary loss, but then no gradient to train with."""
    loss, lowest = losses[step], min(losses.values())
    if not 0 < norm < math.inf:
        reason = "its gradient is not finite" if norm else "its gradient is zero"
    elif not loss < lowest + DIVERGED:  # a NaN counts too
        reason = f"its loss has risen from {lowest:.3g} to {loss:.3g}"
    else:
        return
    sys.exit(f"Step {step} has diverged, and is not saved: {reason}. Lower --lr.")


def save(
    model: Any, optimizer: torch.optim.Optimizer, out: Path, step: int, record: dict[str, Any]
) -> None:
    folder = out / f"step-{step}"
    if df.Communicator.instance().rank() == 0:
        folder.mkdir(exist_ok=True)
        (folder / RECORD).write_text(json.dumps(record), "utf-8")
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)


def prune(out: Path, losses: dict[int, float], options: dict[str, Any]) -> None:
    """Deletes all checkpoints but the newest and the best. `losses` are those of this run."""
    found, recorded = checkpoints(out), {}
    for step in found.keys() - losses.keys():
        record = record_of(found[step])
        if all(record.get("options", {}).get(x) == options[x] for x in options.keys() - {"lr"}):
            recorded[step] = record["loss"]
        else:  # its loss was measured in another way, so nothing shows that it is worse
            del found[step]
    losses = recorded | losses
    newest, best = max(found), min(found, key=lambda step: (losses[step], -step))
    if best != newest:
        tqdm.write(f"Step {newest} is worse than step {best}, so {found[best]} is kept too.")
    for step in found.keys() - {newest, best}:
        shutil.rmtree(found[step])


def resume(model: Any, optimizer: torch.optim.Optimizer, out: Path) -> int:
    """Loads the newest checkpoint, if any, and returns the number of steps already taken."""
    if not (found := checkpoints(out)):
        return 0
    state, rates = state_of(model, optimizer), [group["lr"] for group in optimizer.param_groups]
    try:
        dcp.load(state, checkpoint_id=(folder := found[max(found)]))
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        sys.exit(f"The checkpoint {folder} is damaged, or of another model: {cause}")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate  # the command's, not the checkpoint's
    return max(found)


def main() -> None:
    communicator = df.Communicator.instance()
    device, is_first = communicator.device, communicator.rank() == 0
    arguments = parse_arguments(communicator.size())
    out, length = arguments.out, arguments.length
    transformers.logging.disable_progress_bar()
    ranks = torch.arange(communicator.size()).view(arguments.pp, arguments.dp, arguments.tp)
    mesh = df.DeviceMesh(ranks, names=("pp", "dp", "tp"))
    options = {"fully_shard": "dp" if arguments.fully_shard else None}
    try:
        model, tokenizer = load(
            arguments.model, mesh, microbatches=arguments.microbatches, **options
        )
    except (OSError, ValueError, df.DistfuseError) as error:
        sys.exit(f"--model {arguments.model} cannot be loaded: {error}")
    if not 2 <= length <= (limit := getattr(model.config, "max_position_embeddings", length)):
        sys.exit(f"--length is {length}, but this model takes 2 to {limit} tokens.")
    tokens = tokens_in(arguments.text, tokenizer, length)
    if (largest := int(tokens.max())) >= (known := model.get_input_embeddings().weight.shape[0]):
        sys.exit(f"The tokenizer gives token {largest}, but the model has only {known} embeddings.")
    record = {
        "text": hashlib.sha256(tokens.numpy()).hexdigest(),
        "options": {x: vars(arguments)[x] for x in ("batch", "length", "lr", "bf16", "no_dropout")},
    }
    if out:
        try:
            check_inputs(out, arguments.text, arguments.model)
            check_out(out, arguments.model)
        except OSError as error:
            sys.exit(f"--out {out} cannot be used: {error}")
        check_resumable(out, record, arguments.steps)

    model.train(not arguments.no_dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    done = resume(model, optimizer, out) if out else 0
    steps = range(done + 1, arguments.steps + 1)
    if done and is_first:
        rest = "" if steps else " That was the last: nothing is trained."
        print(f"Resuming after step {done}.{rest}", flush=True)

    def backward_at(step: int) -> torch.Tensor:
        """Adds the gradients of that step's batch, and returns its loss."""
        batch = batch_at(step, tokens, arguments.batch, length).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=arguments.bf16):
            return model.forward_backward(input_ids=batch, labels=batch, use_cache=False)

    def measure() -> tuple[float, float]:
        """Returns the loss and the gradient's norm on the fixed batches.

        The training step's own are noisy, and precede the update that is saved.
        """
        total = 0.0
        for k in range(FIXED_BATCHES):
            total += backward_at(-k).item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.zero_grad()
        return total / FIXED_BATCHES, norm.item()

    losses = {done: measure()[0]} if out and steps else {}
    progress = tqdm(steps, initial=done, total=arguments.steps, disable=not is_first)
    for step in progress:
        loss = backward_at(step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        is_last = step == arguments.steps
        if is_first and (step == 1 or is_last or step % arguments.log_every == 0):
            progress.write(f"step {step}: loss {loss.item():.5f}")
            sys.stdout.flush()
        if out and (is_last or step % arguments.save_every == 0):
            losses[step], norm = measure()
            check_progress(step, losses, norm)
            save(model, optimizer, out, step, record | {"loss": losses[step]})
            if is_first:
                prune(out, losses, record["options"])

    if out:
        model.save_pretrained(out / "model")
        if is_first:
            tokenizer.save_pretrained(out / "model")
            print(f"The model is in {out / 'model'}.")


if __name__ == "__main__":
    main()
