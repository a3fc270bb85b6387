"""Compares the losses of `dh.Trainer` with those of `transformers.Trainer` in a single process.

    python -m benchmarks.trainer_loss losses.json
    launch/mpirun.sh -np 4 python -m benchmarks.trainer_loss losses.json --dp 2 --fully-shard

The first command writes the stock Trainer's losses. The second fails if its own differ from them by
more than 1e-3. Give `--lora` to both or to neither. The text is Python's own language reference, in
padded batches of varying length.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import distfuse as df
import distfuse.huggingface as dh

TOLERANCE = 1e-3


def samples(tokenizer, count, longest):
    paragraphs = sorted(
        {" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")}
    )
    draw = random.Random(0)
    for text in draw.sample([x for x in paragraphs if len(x) > 200], count):
        encoded = tokenizer(text, truncation=True, max_length=draw.randint(longest // 4, longest))
        yield {**encoded, "labels": encoded["input_ids"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("losses", type=Path, help="the file of the stock Trainer's losses")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dp", type=int, default=1, help="the other ranks are tensor-parallel")
    parser.add_argument("--fully-shard", action="store_true")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--batch", type=int, default=4, help="over all ranks")
    parser.add_argument("--length", type=int, default=32, help="of the longest sample")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    communicator = df.Communicator.instance()
    is_reference = communicator.size() == 1
    if is_reference:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
    else:
        grid = torch.arange(communicator.size()).view(options.dp, -1)
        mesh = df.DeviceMesh(grid, names=("dp", "tp"))
        axis = "dp" if options.fully_shard else None
        model = dh.from_pretrained(options.model, mesh, fully_shard=axis, dtype=torch.float32)
    if options.lora:
        import peft

        config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
        torch.manual_seed(0)  # Both runs start from one adapter, however they were loaded.
        shapes = {name: x.shape for name, x in model.named_parameters() if "lora_A" in name}
        model.load_state_dict({k: torch.randn(x) / x[1] ** 0.5 for k, x in shapes.items()}, False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch // options.dp,
            learning_rate=1e-3 if options.lora else 5e-5,
            max_steps=options.steps,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = (transformers.Trainer if is_reference else dh.Trainer)(
            model=model,
            args=args,
            train_dataset=[*samples(tokenizer, options.batch * options.steps, options.length)],
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        )
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    if is_reference:
        options.losses.write_text(json.dumps(losses))
    elif communicator.rank() == 0:
        pairs = zip(losses, json.loads(options.losses.read_text()), strict=True)
        worst = torch.tensor([own - stock for own, stock in pairs]).abs().max().item()
        print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, at most {worst:.1e} from the stock one")
        sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
