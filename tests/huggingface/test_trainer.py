"""`dh.Trainer` on a mesh makes the run that the stock Trainer makes in a single process."""

import copy
import os
import random
import types
from pathlib import Path
from unittest import mock

import accelerate
import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from torch import nn
from transformers.trainer_utils import get_last_checkpoint

import distfuse as df
import distfuse.huggingface as dh
from distfuse.huggingface.trainer import messages
from distfuse.huggingface.trainer.loader import MeshLoader, Position
from distfuse.huggingface.trainer.padding import Pad, Padding
from distfuse.ir.errors import ArgumentError, DistfuseError
from distfuse.pytorch.stand_ins.tensor import StandIn
from tests import jobs

BATCH, WORDS = 4, 32
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
LAUNCHERS = ("LOCAL_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")
PACKED = {"input_ids": Pad(0), "labels": Pad(-100), "position_ids": Pad(0)}


def tokenizer(side="right"):
    words = tokenizers.models.WordLevel({str(k): k for k in range(WORDS)}, "1")
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words),
        pad_token="0",
        mask_token="2",
        padding_side=side,
    )


def samples(count, seed=0):
    draw = random.Random(seed)
    rows = [draw.choices(range(3, WORDS), k=draw.randint(4, 13)) for _ in range(count)]
    return [{"input_ids": x, "attention_mask": [1] * len(x), "labels": x} for x in rows]


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True, mlp_bias=True))


class Bigram(nn.Module):
    """A model that is quick to capture."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"logits": self.head(self.embed(input_ids))}


def bigram_loss(outputs, labels, num_items_in_batch):
    logits = outputs["logits"][:, :-1].transpose(1, 2)
    return nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


def parallelised(model, dp, fully_shard=None):
    ranks = torch.arange(df.Communicator.instance().size())
    mesh = df.DeviceMesh(ranks.view(dp, -1), ("dp", "tp"))
    model = copy.deepcopy(model).to(df.Communicator.instance().device)
    return df.parallelize(model, **dh.shardings(model, mesh), fully_shard=fully_shard)


def arguments(folder, batch=BATCH, **options):
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    quiet = {"disable_tqdm": True, "dataloader_pin_memory": torch.cuda.is_available()}
    usual = {
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "num_train_epochs": 2,
        "save_strategy": "no",
    }
    with mock.patch.dict(os.environ):
        for name in LAUNCHERS:  # Each rank runs the stock Trainer as if it were alone.
            os.environ.pop(name, None)
        args = hf.TrainingArguments(str(folder), **sizes | quiet | usual | options)
    args._n_gpu = min(args.n_gpu, 1)
    return args


def trainer(kind, model, args, **parts):
    parts = {"train_dataset": samples(12), "eval_dataset": samples(6, seed=1)} | parts
    return kind(model, args, data_collator=hf.DataCollatorForSeq2Seq(tokenizer()), **parts)


def logged(run, key="loss"):
    return [entry[key] for entry in run.state.log_history if key in entry]


def assert_same_logs(run, stock, *keys):
    for key in ("loss", "grad_norm", "learning_rate", *keys):
        assert logged(run, key) == pytest.approx(logged(stock, key), abs=1e-4) != [], key


@pytest.fixture
def size(communicator):
    if communicator.size() not in (2, 4):
        pytest.skip("needs 2 or 4 ranks")
    yield communicator.size()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if communicator.device.type == "cuda":
        torch.cuda.set_device(communicator.device)  # which TrainingArguments has changed


@pytest.fixture
def pair(size):
    if size != 2:
        pytest.skip("more ranks show nothing new")


@pytest.fixture
def folder(tmp_path, size):
    """The first rank's temporary folder."""
    return messages.from_first(tmp_path, df.DeviceMesh(range(size)), "a folder") / "run"


@pytest.mark.mpi
def test_a_sharded_model_follows_the_stock_trainer(size, folder, tmp_path):
    if size != 4:
        pytest.skip("needs a 2 x 2 mesh")
    model = llama()
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "weight_decay": 0.1}
    options |= {"include_num_input_tokens_seen": "non_padding"}
    stock = trainer(hf.Trainer, copy.deepcopy(model), arguments(tmp_path, **options))
    stock.train()
    run = trainer(dh.Trainer, parallelised(model, 2, "dp"), arguments(folder, 2, **options))
    run.train()
    assert_same_logs(run, stock, "num_input_tokens_seen", "total_flos", "epoch")
    run.save_model()
    saved = hf.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(saved, stock.model.cpu().state_dict(), atol=1e-4, rtol=0)


@pytest.mark.mpi
@pytest.mark.slow
def test_sharded_experts_are_loaded_trained_and_saved(size, folder, tmp_path):
    config = hf.MixtralConfig(**SIZES, num_local_experts=3, output_router_logits=True)
    torch.manual_seed(0)
    (model := hf.MixtralForCausalLM(config)).save_pretrained(tmp_path / "start")
    stock = trainer(hf.Trainer, model, arguments(tmp_path, max_grad_norm=0.5))
    stock.train()
    mesh = df.DeviceMesh(torch.arange(size).view(-1, 2), ("dp", "ep"))
    model = dh.from_pretrained(tmp_path / "start", mesh, fully_shard="dp")
    run = trainer(dh.Trainer, model, arguments(folder, BATCH // size, max_grad_norm=0.5))
    run.train()
    assert_same_logs(run, stock)
    assert "RaggedAllToAll" in model.explain()
    run.save_model()
    saved = hf.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(saved, stock.model.cpu().state_dict(), atol=1e-4, rtol=0)


@pytest.mark.mpi
def test_adapters_follow_the_stock_trainer_and_resume(pair, folder, tmp_path):
    """They are added after `parallelize`, and are trained together with a sharded weight."""
    peft = pytest.importorskip("peft")
    model, data = llama(), {"train_dataset": samples(4)}
    saving = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 4}

    def adapted(base):
        torch.manual_seed(1)
        lora = peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"], bias="all")
        return peft.get_peft_model(base, lora)

    run = trainer(dh.Trainer, adapted(parallelised(model, 1)), arguments(folder, **saving), **data)
    run.train()
    run.train(str(folder / "checkpoint-2"))  # Its log has the first run's first two steps.
    stock = trainer(hf.Trainer, adapted(model), arguments(tmp_path, **saving), **data)
    stock.train()
    assert_same_logs(run, stock)


@pytest.mark.mpi
def test_a_layer_that_is_added_later_keeps_the_stock_optimisers_groups(pair, folder):
    """Otherwise a checkpoint fits only runs whose same parameters are sharded."""
    model = parallelised(Bigram(), 2)
    model.extra = nn.Linear(8, 8, device=df.Communicator.instance().device)
    groups = trainer(dh.Trainer, model, arguments(folder)).create_optimizer().param_groups
    assert [len(group["params"]) for group in groups] == [3, 2]


@pytest.mark.mpi
def test_a_plain_model_with_a_loss_and_an_optimiser_of_the_scripts(pair, folder, tmp_path):
    """The last training batch has one row for two ranks, and the last evaluation batch three."""
    seen = []

    def loss(outputs, labels, num_items_in_batch):
        total = bigram_loss(outputs, labels, num_items_in_batch)
        if isinstance(logits := outputs["logits"], StandIn):
            seen.append(logits.alias.storage.is_gathered)
        return total

    class Peek(hf.TrainerCallback):
        def on_epoch_begin(self, args, state, control, train_dataloader, **others):
            next(iter(train_dataloader))

    def run(kind, model, args):
        made = trainer(
            kind,
            model,
            args,
            callbacks=[Peek],
            train_dataset=samples(9),
            eval_dataset=samples(7, seed=1),
            compute_loss_func=loss,
            optimizers=(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), None),
            compute_metrics=lambda x: {"hits": (x.predictions == x.label_ids).sum()},
            preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        )
        made.train()
        return made, made.predict(made.eval_dataset)

    model, options = Bigram(), {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    stock, expected = run(hf.Trainer, copy.deepcopy(model), arguments(tmp_path, **options))
    ours, predicted = run(dh.Trainer, model, arguments(folder, 2, **options))
    assert_same_logs(ours, stock, "eval_loss", "eval_hits")
    np.testing.assert_array_equal(predicted[:2], expected[:2])
    assert seen and not any(seen)


@pytest.mark.mpi
def test_checkpoints(pair, folder, tmp_path, communicator):
    model, parts = Bigram(), {"compute_loss_func": bigram_loss}
    saving = {"save_strategy": "steps", "save_steps": 2}
    stock = trainer(hf.Trainer, copy.deepcopy(model), arguments(tmp_path, **saving), **parts)
    stock.train()

    # A save that fails leaves the earlier one as the latest, even with room for only one.
    sharded, args = parallelised(model, 2, "dp"), arguments(folder, 2, save_total_limit=1, **saving)
    run = trainer(dh.Trainer, sharded, args, **parts)
    run._save_scaler = mock.Mock(side_effect=[None, OSError("full")])
    with pytest.raises(OSError, match="full"):
        run.train()
    assert get_last_checkpoint(folder) == str(folder / "checkpoint-2")

    # It resumes on another mesh, and so does the stock Trainer's.
    other = parallelised(model, 1)
    for source in (folder, tmp_path):
        run = trainer(dh.Trainer, other, arguments(folder), **parts)
        run.train(str(source / "checkpoint-2"))
        assert_same_logs(run, stock, "epoch")

    # With half the batch size, it still sees just the remaining samples.
    run, rows = trainer(dh.Trainer, other, arguments(folder, 2), **parts), []
    run.floating_point_ops = lambda batch: rows.extend(batch["input_ids"].tolist()) or 0
    run.train(True)
    orders = [torch.randperm(12, generator=torch.Generator().manual_seed(42 + k)) for k in (0, 1)]
    remaining = [run.train_dataset[k]["input_ids"] for k in torch.cat(orders)[8:]]
    assert [[word for word in row if word] for row in rows] == remaining
    assert run.state.global_step == run.state.max_steps == 10

    # One rank's callback stops all, and the best of the checkpoints stays.
    class Stop(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == 4 and communicator.rank() == 1

    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    best |= {"metric_for_best_model": "order", "greater_is_better": False, "save_total_limit": 1}
    run = trainer(dh.Trainer, other, arguments(folder, **saving, **best), callbacks=[Stop], **parts)
    run.compute_metrics = lambda predictions: {"order": run.state.global_step}
    assert run.train().global_step == 4
    first, second = logged(run, "eval_loss")
    assert run.evaluate()["eval_loss"] == pytest.approx(first, abs=1e-6) != second
    assert os.listdir(folder) == ["checkpoint-2"]


@pytest.mark.mpi
def test_weights_that_are_saved_in_another_form_are_loaded(pair, folder):
    def experts():
        return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=2))

    saved = experts()
    parallelised(saved, 1).save_pretrained(folder)
    run = trainer(dh.Trainer, parallelised(experts(), 2, "dp"), arguments(folder))
    run.state.best_model_checkpoint = str(folder)
    run._load_best_model()
    torch.testing.assert_close(df.full_state_dict(run.model), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.mpi
def test_other_trainers_are_refused(pair, folder):
    class Unwrapped(hf.Trainer):
        def _wrap_model(self, model, **options):
            self.accelerator.prepare_model = lambda model, *others, **named: model
            return model

    model = parallelised(Bigram(), 2)
    attempts = [
        lambda: trainer(hf.Trainer, model, arguments(folder)).train(),
        lambda: trainer(Unwrapped, model, arguments(folder)).train(),
        lambda: trainer(Unwrapped, model, arguments(folder)).evaluate(),
        lambda: accelerate.Accelerator().prepare(model),
        lambda: nn.parallel.DistributedDataParallel(nn.Sequential(model)),
        lambda: nn.DataParallel(model),
    ]
    for attempt in attempts:
        with pytest.raises(DistfuseError, match=r"Use dh\.Trainer"):
            attempt()


@pytest.mark.parametrize(
    ("name", "value"), [("torch_compile", True), ("optim", "adamw_bnb_8bit"), ("fsdp", True)]
)
def test_arguments_that_cannot_work_are_named(name, value, tmp_path):
    args = arguments(tmp_path)
    setattr(args, name, value)
    with pytest.raises(ArgumentError, match=name):
        dh.Trainer(Bigram(), args)


@pytest.mark.mpi
def test_a_model_that_was_parallelised_on_another_device_is_refused(pair, tmp_path):
    model, args = parallelised(Bigram(), 1), arguments(tmp_path)
    elsewhere = mock.patch.object(hf.TrainingArguments, "device", torch.device("meta"))
    with elsewhere, pytest.raises(ArgumentError, match="Move it there before parallelize"):
        dh.Trainer(model, args)


def batches_on_four_ranks(dataset, collate, position=Position(), dp=2):  # noqa: B008
    """Returns each rank's global batches, and the numbers of samples that it has collated."""
    args = vars(hf.TrainingArguments) | {"device": torch.device("cpu")}
    rows = df.DeviceMesh(torch.arange(4).view(dp, -1), ("dp", "tp")).sharding("dp")

    def script():
        counts = []

        def counting(features):
            counts.append(len(features))
            return collate(copy.deepcopy(features))

        settings = types.SimpleNamespace(**args)
        loader = MeshLoader(dataset, counting, None, BATCH, rows, Padding(PACKED), settings)
        loader.position = position
        loader.track(position.epoch)
        return [{k: torch.as_tensor(x).tolist() for k, x in y.items()} for y in loader], counts

    return zip(*df.simulate(script, 4))


def whole_batches(dataset, collate):
    parts = [copy.deepcopy(dataset[k : k + BATCH]) for k in range(0, len(dataset), BATCH)]
    return [{k: torch.as_tensor(x).tolist() for k, x in collate(y).items()} for y in parts]


def labels_include_padding(features):
    batch = tokenizer().pad([{"input_ids": x["input_ids"]} for x in features], return_tensors="pt")
    return {**batch, "labels": batch["input_ids"]}


def with_more(key, make):
    collate = hf.DataCollatorForSeq2Seq(tokenizer("left"))
    return lambda features: {**(batch := collate(features)), key: make(batch["input_ids"])}


@pytest.mark.parametrize("count", [9, 11])
@pytest.mark.parametrize(
    "collate",
    [
        hf.DataCollatorForSeq2Seq(tokenizer()),
        hf.DataCollatorForSeq2Seq(tokenizer("left"), pad_to_multiple_of=2),
        labels_include_padding,
    ],
    ids=["right", "left", "labels"],
)
def test_ranks_pad_their_own_rows_as_the_collator_would(collate, count):
    batches, counts = batches_on_four_ranks(samples(count), collate)
    assert batches == (whole_batches(samples(count), collate),) * 4
    assert counts[1:] == ([], [2, 2] + [1] * (count == 11), [])


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("targets", lambda x: torch.arange(len(x))),
        ("position_ids", lambda x: torch.arange(x.shape[1]).expand_as(x)),
        ("length", lambda x: x.shape[1]),
    ],
)
def test_rows_that_depend_on_their_batch_are_collated_whole(key, make):
    with pytest.warns(UserWarning, match=f"whole batches.* {key}"):
        batches, _ = batches_on_four_ranks(samples(11), with_more(key, make))
    assert batches == (whole_batches(samples(11), with_more(key, make)),) * 4


def test_packed_sequences_give_one_row_for_each_rank():
    collate, data = hf.DataCollatorWithFlattening(), samples(6)
    batches, _ = batches_on_four_ranks(data, collate, dp=4)
    for batch, whole in zip(batches[3], whole_batches(data, collate), strict=True):
        tokens = torch.tensor(batch["input_ids"]) != 0
        assert len(tokens) == whole["position_ids"][0].count(0)
        assert {key: [torch.tensor(x)[tokens].tolist()] for key, x in batch.items()} == whole
        assert (torch.tensor(batch["labels"])[~tokens] == -100).all()


def test_random_masks_are_shared_by_a_group_and_repeat_on_resuming():
    collate = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5)
    data = [{"input_ids": x["input_ids"]} for x in samples(2)] * 2 + [{"input_ids": [5] * 12}] * 4
    batches, counts = batches_on_four_ranks(data, collate)
    assert batches == (batches[0],) * 4 and counts[2] == [2, 2]
    assert len({*map(tuple, batches[0][1]["labels"])}) == 4
    assert next(batches_on_four_ranks(data, collate, Position(0, 4)))[3] == batches[0][1:]


def test_a_stream_is_read_once_and_resumes_inside_a_batch():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter({"x": [k]} for k in range(10))

    batches, counts = batches_on_four_ranks(Stream(), hf.default_data_collator, Position(0, 5))
    assert batches == ([{"x": [[5], [6], [7]]}, {"x": [[8], [9]]}],) * 4
    assert counts == ([4, 4, 2], [], [], [])


def test_under_torchrun_the_arguments_may_come_first(tmp_path):
    script = f"""
        import transformers
        import distfuse.huggingface as dh
        assert "transformers.trainer" not in sys.modules

        class Line(torch.nn.Linear):
            def forward(self, x, labels):
                return {{"loss": (super().forward(x)[:, 0] - labels).square().mean()}}

        args = transformers.TrainingArguments(
            {str(tmp_path)!r}, per_device_train_batch_size=2, max_steps=1, use_cpu=True
        )
        model = Line(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        data = [{{"x": [float(k)], "labels": 0.0}} for k in range(4)]
        say(f"loss={{dh.Trainer(model, args, train_dataset=data).train().training_loss}}")
    """
    result = jobs.run(jobs.under("torchrun", jobs.python(script)))
    assert result.stdout.count("loss=3.5\n") == 2, result.stdout + result.stderr
    assert Path(tmp_path, "checkpoint-1", "model.safetensors").exists()


@pytest.mark.mpi
def test_a_pipeline_takes_a_loss_of_the_scripts(pair, folder, tmp_path):
    model, options = Bigram(), {"gradient_accumulation_steps": 2}
    short = [{k: x[:4] for k, x in y.items()} for y in samples(8)]
    parts = {"train_dataset": short, "compute_loss_func": bigram_loss}
    stock = trainer(hf.Trainer, copy.deepcopy(model), arguments(tmp_path, **options), **parts)
    stock.train()
    stages = {"embed": df.DeviceMesh([0]), "head": df.DeviceMesh([1])}
    df.parallelize(model.to(df.Communicator.instance().device), stages=stages, microbatches=2)
    run = trainer(dh.Trainer, model, arguments(folder, **options), **parts)
    run.train()
    assert_same_logs(run, stock)


@pytest.mark.mpi
@pytest.mark.slow
def test_a_pipeline_follows_the_stock_trainer_and_resumes_without_stages(size, folder, tmp_path):
    sizes = SIZES | {"num_hidden_layers": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True))
    data = {"train_dataset": samples(16)}
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    stock = trainer(hf.Trainer, copy.deepcopy(model), arguments(tmp_path, **options), **data)
    stock.train()
    expected = stock.evaluate()["eval_loss"]
    options |= {"save_strategy": "steps", "save_steps": 1}
    mesh = df.DeviceMesh(torch.arange(size).view(-1, 2), ("dp", "pp"))
    staged = copy.deepcopy(model).to(df.Communicator.instance().device)
    df.parallelize(staged, **dh.shardings(staged, mesh), microbatches=2)
    run = trainer(dh.Trainer, staged, arguments(folder, 2 * BATCH // size, **options), **data)
    run.train()
    assert_same_logs(run, stock)
    run.train(str(folder / "checkpoint-2"))
    assert_same_logs(run, stock)
    assert run.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)
    flat = trainer(dh.Trainer, model, arguments(folder, BATCH // size, **options), **data)
    flat.train(str(folder / "checkpoint-2"))
    assert_same_logs(flat, stock)
    run.train(str(folder / "checkpoint-3"))  # which `flat` has just written
    assert_same_logs(run, stock)
