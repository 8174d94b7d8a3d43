"""Training a LoRA adapter on a patched model with the Transformers Trainer, on one device or several."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from ..console import progress
from ..data.packing import PackedSamples
from ..data.retrieval import RetrievalSamples
from ..errors import UnsupportedError
from ..hf import overrides
from ..models.spec import ModelSpec
from . import objectives
from .activations import activations
from .lora import add_adapter

Samples = PackedSamples | RetrievalSamples


@dataclass(frozen=True)
class Schedule:
    objective: str
    steps: int
    processes: int
    accumulation: int  # samples in a step, for each process
    learning_rate: float
    lora_rank: int
    lora_targets: list[str] | None
    activations: str
    save_steps: int
    seed: int


class _Turns(torch.utils.data.Dataset):
    """Takes a sample from each source in turn."""

    def __init__(self, sources: Sequence[Samples], count: int) -> None:
        self.sources, self.count = sources, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number, source = divmod(index, len(self.sources))
        return {name: torch.tensor(value) for name, value in self.sources[source][number]._asdict().items()}


class _AdapterTrainer(Trainer):
    def save_model(self, output_dir: str, **_: Any) -> None:
        """PEFT gathers a sharded adapter by itself. The Trainer would gather all the frozen weights too."""
        self.model.save_pretrained(output_dir, is_main_process=self.args.should_save, save_embedding_layers=False)


class _StopAtNan(TrainerCallback):
    """Before the optimizer's step, so that no spoilt weights are ever saved."""

    def on_pre_optimizer_step(self, arguments: Any, state: Any, *_: Any, model: Any, **__: Any) -> None:
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        if not (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).isfinite():
            kept = last_whole_checkpoint(Path(arguments.output_dir))
            raise FloatingPointError(
                f"the loss or its gradient became NaN or infinite at step {state.global_step + 1}; "
                + (f"the last good checkpoint is {kept}. " if kept else "no checkpoint had been saved yet. ")
                + "Try a lower --learning-rate or --dtype float32 in a new --out folder; --scores reuses a calibration"
            )


class _Progress(TrainerCallback):
    bar: Any = None

    def on_train_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        hidden = not state.is_world_process_zero
        self.bar = progress("Training", "step", total=state.max_steps, initial=state.global_step, disable=hidden)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.bar.update()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=logs["loss"], refresh=False)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()


def _arguments_for(device: torch.device, processes: int) -> Any:
    """In one process, `TrainingArguments` would take GPU 0 wherever the model is, and DataParallel over the rest."""

    class OnOneDevice(TrainingArguments):
        @functools.cached_property
        def _setup_devices(self) -> torch.device:
            AcceleratorState._reset_state(reset_partial_state=True)
            self.distributed_state, self._n_gpu = PartialState(cpu=self.use_cpu), int(not self.use_cpu)
            self.distributed_state.device = device  # the Trainer's Accelerator shares this state
            return device

    return OnOneDevice if processes == 1 else TrainingArguments


def make_trainer(model: Any, samples: Any, schedule: Schedule, folder: Path, device: torch.device) -> Trainer:
    arguments = _arguments_for(device, schedule.processes)(
        str(folder),
        max_steps=schedule.steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=schedule.accumulation,
        learning_rate=schedule.learning_rate,
        warmup_steps=schedule.steps // 20,
        logging_steps=5,
        save_steps=schedule.save_steps,
        save_total_limit=2,
        seed=schedule.seed,
        use_cpu=device.type == "cpu",
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = _AdapterTrainer(model, arguments, train_dataset=samples, callbacks=[_StopAtNan(), _Progress()])
    trainer.remove_callback(PrinterCallback)
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise UnsupportedError("training supports FSDP version 2 only; set fsdp_version: 2 in the accelerate config")
    return trainer


def train_adapter(model: Any, spec: ModelSpec, sources: Sequence[Samples], schedule: Schedule, folder: Path) -> Path:
    """Returns the folder of the trained adapter. A run that `folder` holds is resumed."""
    set_seed(schedule.seed)
    if schedule.objective == "distill":
        _switch_dropout_off(model)  # student and teacher must see the same function
    adapted = add_adapter(model, schedule.lora_rank, schedule.lora_targets)
    loss = objectives.self_distillation if schedule.objective == "distill" else objectives.next_token
    overrides.install(model, "forward", functools.partial(loss, spec.logits_of(model)))
    samples = _Turns(sources, schedule.steps * schedule.accumulation * schedule.processes)
    trainer, last = make_trainer(adapted, samples, schedule, folder, model.device), last_whole_checkpoint(folder)
    if steps_done(folder) < schedule.steps:
        with activations(model, schedule.activations):
            trainer.train(last and str(last))  # which saves at its last step
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()
    return folder / f"checkpoint-{schedule.steps}"


def _switch_dropout_off(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if hasattr(module, "attention_dropout"):
            module.attention_dropout = 0.0


def steps_done(folder: Path) -> int:
    return _step_of(last) if (last := last_whole_checkpoint(folder)) else 0


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The Trainer writes its state last, so a checkpoint that a kill cut short has none, or a broken one."""
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=_step_of, reverse=True):
        try:
            json.loads((checkpoint / "trainer_state.json").read_bytes())
        except (OSError, ValueError):
            continue
        return checkpoint
    return None
