"""The subclass of `transformers.Trainer`. Its loops are the stock ones."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
import transformers
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset, RandomSampler
from transformers import TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints
from transformers.utils import SAFE_WEIGHTS_NAME

from distfuse.huggingface.layout import shardings
from distfuse.huggingface.trainer import arguments, checkpoint, messages
from distfuse.huggingface.trainer.accelerator import MeshAccelerator, adopt_job
from distfuse.huggingface.trainer.loader import MeshLoader, Position
from distfuse.huggingface.trainer.padding import Pad, Padding
from distfuse.ir.errors import ArgumentError, ShardingError
from distfuse.ir.placement import Sharding
from distfuse.pytorch import parallelize
from distfuse.pytorch.parallel.integrations.saving import gather_to_first_rank, write_on_first_rank
from distfuse.pytorch.parallel.pipeline.runner import pipeline_of
from distfuse.pytorch.parallel.replicas.broadcast import from_first_rank
from distfuse.pytorch.parallel.runner import annotations_of
from distfuse.pytorch.parallel.shared_errors import raising_on_every_rank
from distfuse.pytorch.stand_ins.script import on_shards
from distfuse.pytorch.stand_ins.tensor import StandIn
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.tensor.device_mesh import DeviceMesh

# The stock class is only partly annotated, and differs between versions.
_Stock: Any = transformers.Trainer

_DECISIONS = ("training_stop", "epoch_stop", "save", "evaluate", "log")


class Trainer(_Stock):  # type: ignore[misc]
    """`transformers.Trainer` on a mesh. It takes the same arguments, and every rank must make it.

    A parallelised model keeps its mesh, and any other is made data-parallel over all ranks. The
    `per_device` batch sizes are those of each data-parallel coordinate. The run is the one that a
    single process would make with the global batch, and hooks see that batch and its outputs.
    """

    supports_parallelized_models = True  # which parallel/integrations/other_trainers.py looks for

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *others: Any,
        **named: Any,
    ) -> None:
        args = args or TrainingArguments(output_dir="tmp_trainer")
        arguments.check(args)
        adopt_job(args)
        self.args = args
        self._loader: MeshLoader | None = None  # of the running `train`
        self._resumed_from: Path | None = None
        self._began_midway = False  # whether the running epoch has been resumed
        names = {} if model is None else {id(x): name for name, x in model.named_parameters()}
        if model is not None:
            self._parallelize(model)
        super().__init__(model, args, *others, **named)
        # An optimiser that was made for the plain model must train the parameters that it has now.
        for group in self.optimizer.param_groups if self.optimizer else ():
            group["params"] = [
                self.model.get_parameter(names[id(x)]) if id(x) in names else x
                for x in group["params"]
            ]

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._parallelize(super().call_model_init(trial))

    def _parallelize(self, model: nn.Module) -> nn.Module:
        ranks = Communicator.instance().size()
        if annotations_of(model) is None:
            if not any(x.is_meta for x in model.parameters()):
                model.to(self.args.device)
            parallelize(model, **shardings(model, DeviceMesh([*range(ranks)], names=["dp"])))
        annotations = annotations_of(model)
        assert annotations is not None
        mesh = self._mesh = annotations.mesh
        if mesh.size != ranks:
            raise ShardingError(f"dh.Trainer needs a mesh of all {ranks} ranks, unlike the {mesh}.")
        # Under the stock Trainer a script need not place its model, but shards cannot move.
        placed = {x.device.type for x in model.parameters() if isinstance(x, DTensor)}
        if elsewhere := placed - {self.args.device.type}:
            raise ArgumentError(
                f"The model was parallelised on {elsewhere.pop()}, but dh.Trainer trains on "
                f"{self.args.device}. Move it there before parallelize, or change use_cpu."
            )
        given = (x.entries[0] for x in annotations.inputs.values() if x.ndim and x.entries[0])
        by_name = [name for name in mesh.names if name in ("dp", "ep")]
        self._rows: Sharding = mesh.sharding(next(given, by_name))
        return model

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ArgumentError(
                "dh.Trainer cannot take the FSDP or DeepSpeed that accelerate launch turns on. "
                'Launch without it, and give fully_shard="dp" to dh.from_pretrained.'
            )
        self.accelerator.__class__ = MeshAccelerator  # The Trainer has no way to name another.
        self.gather_function = self.accelerator.gather_for_metrics

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """`parallelize` has placed its tensors, but not those of a module around its model."""
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            if type(x) is nn.Parameter or x.device.type != device.type:
                x.data = from_first_rank(x.to(device), self._mesh, f"the first rank's {name}")

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        with self.accelerator.autocast(), on_shards(self._mesh):
            yield

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Any:
        """A pipeline interleaves its two passes, so it must know the loss's scale beforehand.

        The stock step therefore runs on a loss of 1, whose gradient is that scale.
        """
        if (forward_backward := pipeline_of(model)) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        one = torch.ones((), device=self.args.device, requires_grad=True)
        with mock.patch.dict(vars(self), compute_loss=lambda *others, **named: one * 1):
            share = super().training_step(model, inputs, num_items_in_batch)
        assert one.grad is not None

        def loss_of(**given: Any) -> Any:
            return self.compute_loss(model, given, num_items_in_batch=num_items_in_batch)

        with self.compute_loss_context_manager():
            return share * forward_backward.of(loss_of, one.grad, **self._prepare_inputs(inputs))

    def create_optimizer(self, *others: Any, **named: Any) -> Any:
        """Recent versions make a group for each mesh, and one for plain parameters.

        A checkpoint would then fit no other layout, and the stock Trainer's would not fit this one.
        """
        with mock.patch("transformers.trainer.has_mixed_dtensor", lambda xs: False, create=True):
            return super().create_optimizer(*others, **named)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # The accelerator's clipping takes plain gradients beside DTensors.

    # Batches

    def _global(self, batch_size: int) -> int:
        shards = math.prod(self._mesh.shape[axis] for axis in self._rows.axes_on(0))
        return batch_size * (1 if self.accelerator.split_batches else shards)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._global(self._train_batch_size) * args.gradient_accumulation_steps

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> MeshLoader:
        collate = self.data_collator
        if isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ())):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        is_indexed = not isinstance(dataset, IterableDataset)
        sampler = sampler_fn(dataset) if sampler_fn and is_indexed else None
        if type(sampler) is RandomSampler and sampler.generator is None:
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            options = sampler.replacement, sampler.num_samples
            sampler = SeedableRandomSampler(sampler.data_source, *options, data_seed=seed)
        elif isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size = self._global(sampler.batch_size)
            sampler = None if description == "test" else sampler  # Predictions keep their order.
        size, padding = self._global(batch_size), Padding(self._pads_for_packed())
        return MeshLoader(dataset, collate, sampler, size, self._rows, padding, self.args)

    def _pads_for_packed(self) -> dict[str, Pad]:
        """Returns how to pad a row of packed sequences, if that leaves the loss as it is.

        No token of a causal model sees what follows it. But a router's loss would count the
        padding, and FlashAttention finds the sequences only in a batch of one row.
        """
        config = getattr(self.model, "config", None)
        is_flash = "flash" in str(getattr(config, "_attn_implementation", ""))
        has_router_loss = getattr(config, "output_router_logits", False)
        if not self._loss_shifts_labels or is_flash or has_router_loss:
            return {}
        token = getattr(self.processing_class, "pad_token_id", None) or 0
        return {"input_ids": Pad(token), "labels": Pad(-100), "position_ids": Pad(0)}

    def _prepare_input(self, data: Any) -> Any:
        return data if isinstance(data, StandIn) else super()._prepare_input(data)

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        # The Trainer sums the ranks' counts.
        return float(super().floating_point_ops(inputs) / self.args.world_size)

    # Evaluating and deciding

    def prediction_step(self, *others: Any, **named: Any) -> Any:
        with on_shards(self._mesh):
            loss, logits, labels = super().prediction_step(*others, **named)
            # Under autocast, accelerate gives the stock Trainer's metrics float32 outputs.
            return loss, convert_to_fp32(logits) if self.accelerator.native_amp else logits, labels

    def evaluation_loop(self, dataloader: Any, *others: Any, **named: Any) -> Any:
        size, preprocess = self.args.per_device_eval_batch_size, self.preprocess_logits_for_metrics

        def preprocess_shards(logits: Any, labels: Any) -> Any:
            with on_shards(self._mesh):
                return preprocess(logits, labels)

        self.preprocess_logits_for_metrics: Any = preprocess and preprocess_shards
        if isinstance(dataloader, MeshLoader):  # The stock loop weights each batch's loss by this.
            self.args.per_device_eval_batch_size = dataloader.batch_size
        try:
            return super().evaluation_loop(dataloader, *others, **named)
        finally:
            self.args.per_device_eval_batch_size = size
            self.preprocess_logits_for_metrics = preprocess

    def _maybe_log_save_evaluate(self, *others: Any, **named: Any) -> None:
        self._share_decisions()
        if self._loader is not None and self._began_midway:
            epoch, sample = self._loader.position
            self.state.epoch = epoch + sample / self._loader.batch_size / len(self._loader)
        calls_back = (
            self.control.should_log or self.control.should_evaluate or self.control.should_save
        )
        super()._maybe_log_save_evaluate(*others, **named)
        if calls_back:
            self._share_decisions()

    def _evaluate(self, *others: Any, **named: Any) -> Any:
        metrics = super()._evaluate(*others, **named)  # A save may follow it.
        self._share_decisions()
        return metrics

    def _share_decisions(self) -> None:
        """Makes all ranks do what a callback has asked of any, say by that rank's clock."""
        own = [name for name in _DECISIONS if getattr(self.control, f"should_{name}")]
        for asked in messages.from_all(own, self._mesh, "the Trainer's decisions").values():
            for name in asked:
                setattr(self.control, f"should_{name}", True)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves what `from_pretrained` reads. Every rank must call this."""
        folder = Path(output_dir or str(self.args.output_dir))
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(str(folder))
        else:
            wholes = gather_to_first_rank(self.model.state_dict(), self._mesh, "save_model")

            def write(staged: str) -> None:  # safetensors takes no tied or strided tensors.
                layout = torch.contiguous_format
                weights = {name: x.clone(memory_format=layout) for name, x in wholes.items()}
                path = Path(staged, SAFE_WEIGHTS_NAME)
                safetensors.torch.save_file(weights, path, {"format": "pt"})

            write_on_first_rank(folder, write, self._mesh, "save_model")
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        with raising_on_every_rank(self._mesh, "save_model"):
            if self.args.should_save:
                if processor is not None:
                    processor.save_pretrained(str(folder))
                torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.store_flos()
        run, state = Path(self._get_output_dir(trial)), self.state
        folder = run / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
        with checkpoint.staged(folder, self._mesh) as staging:
            if best == folder or best.exists():
                state.best_model_checkpoint = str(best)
            self.save_model(str(staging), _internal_call=True)
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(str(staging))
                self._save_scaler(str(staging))
                checkpoint.save_generators(staging, self.args.device)
            if self._loader is not None:
                checkpoint.save_position(self._loader.position, staging)
            if self.args.should_save:
                callbacks = (*self.callback_handler.callbacks, self.control)
                stateful: Any = [x for x in callbacks if isinstance(x, ExportableState)]
                state.stateful_callbacks = TrainerState(
                    stateful_callbacks=stateful
                ).stateful_callbacks
                state.save_to_json(str(staging / TRAINER_STATE_NAME))
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if self.args.should_save:
            limit = self.args.save_total_limit
            rotate_checkpoints(str(run), limit, state.best_model_checkpoint, use_mtime=True)
        Communicator.instance().barrier()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoint.save_optimizer(self.optimizer, Path(output_dir))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    # Resuming

    def _inner_training_loop(self, *others: Any, **named: Any) -> Any:
        folder = named.get("resume_from_checkpoint")
        self._resumed_from = None if folder is None else Path(folder)
        try:
            return super()._inner_training_loop(*others, **named)
        finally:
            self._loader = None

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Finds a resumed run's place in the data, and counts its remaining steps from there.

        The stock Trainer derives the place from the step, which is wrong with another batch size.
        """
        epochs, per_epoch, *sizes, steps = super().set_initial_training_values(args, dataloader)
        loader = self._loader = dataloader if isinstance(dataloader, MeshLoader) else None
        if loader is not None and self._resumed_from is not None:
            state = TrainerState.load_from_json(str(self._resumed_from / TRAINER_STATE_NAME))
            epoch, sample = checkpoint.load_position(self._resumed_from, state, loader, args)
            loader.position = Position(epoch, 0 if args.ignore_data_skip else sample)
            if loader.is_sized:
                left = math.ceil(len(loader.starts(sample)) / args.gradient_accumulation_steps)
                ahead = state.global_step - ((epoch + 1) * per_epoch - left)
                if args.max_steps > 0:
                    epochs = math.ceil((steps - ahead) / per_epoch)
                else:
                    steps += ahead
                if not left:
                    loader.position = Position(epoch + 1)
        return epochs, per_epoch, *sizes, steps

    def _init_training_state(self, *others: Any, **named: Any) -> Any:
        done = super()._init_training_state(*others, **named)
        return done if self._loader is None else (self._loader.position.epoch, 0)

    def _run_epoch(self, **named: Any) -> None:
        loader = self._loader
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        self._began_midway = False
        if loader is not None:
            loader.track(named["epoch"])
        if loader is not None and loader.is_sized:
            self._began_midway = loader.position.sample > 0
            batches = len(loader.starts(loader.position.sample))
            steps = math.ceil(batches / self.args.gradient_accumulation_steps)
            named |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        super()._run_epoch(**named)

    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        if not checkpoint.load_converted_weights(self.model, Path(folder), self._mesh):
            super()._load_from_checkpoint(folder, model)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        if not checkpoint.load_converted_weights(self.model, folder, self._mesh):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is not None and checkpoint.load_optimizer(self.optimizer, Path(folder)):
            saved = torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(saved)

    def _load_rng_state(self, folder: str | None) -> None:
        if folder is not None:
            checkpoint.load_generators(Path(folder), self.args.device)
