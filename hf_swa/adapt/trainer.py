"""Training a LoRA adapter on a patched model with the Transformers Trainer, on one device or several."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from .. import overrides
from ..attachment import CHECKPOINTING_NAMES
from ..data.packing import PackedSamples
from ..data.retrieval import RetrievalSamples
from ..errors import UnsupportedError
from . import objectives
from .lora import add_adapter

CHECKPOINT_ABOVE = 2**27  # tokens x width x layers at which activations are recomputed instead of kept
Samples = PackedSamples | RetrievalSamples


@dataclass(frozen=True)
class Schedule:
    objective: str
    steps: int
    accumulation: int  # samples in a step, for each process
    learning_rate: float
    lora_rank: int
    lora_targets: list[str] | None
    gradient_checkpointing: bool | None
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


class _Progress(ProgressCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_description("Training", refresh=False)
            self.training_bar.set_postfix(loss=logs["loss"])


def train_adapter(model: Any, sources: Sequence[Samples], schedule: Schedule, folder: Path) -> Path:
    """Returns the folder of the trained adapter. A run that `folder` holds is resumed."""
    set_seed(schedule.seed)
    if schedule.objective == "distill":
        _switch_dropout_off(model)  # student and teacher must see the same function
    size = sources[0].length * model.config.hidden_size * model.config.num_hidden_layers
    if size > CHECKPOINT_ABOVE if schedule.gradient_checkpointing is None else schedule.gradient_checkpointing:
        getattr(model, next(f"{name}_enable" for name in CHECKPOINTING_NAMES if hasattr(model, f"{name}_enable")))()
    adapted = add_adapter(model, schedule.lora_rank, schedule.lora_targets)
    loss = objectives.self_distillation if schedule.objective == "distill" else objectives.next_token
    overrides.install(model, "forward", loss)
    arguments = TrainingArguments(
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
        use_cpu=model.device.type == "cpu",
        ddp_find_unused_parameters=False,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # several GPUs need a process each, not DataParallel
    samples = _Turns(sources, schedule.steps * schedule.accumulation * arguments.world_size)
    trainer = _AdapterTrainer(adapted, arguments, train_dataset=samples, callbacks=[_StopAtNan(), _Progress()])
    trainer.remove_callback(PrinterCallback)
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise UnsupportedError("training supports FSDP version 2 only; set fsdp_version: 2 in the accelerate config")
    last = last_whole_checkpoint(folder)
    if last is None or last.name != f"checkpoint-{schedule.steps}":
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


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The Trainer writes its state last, so a checkpoint that a kill cut short has none, or a broken one."""
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(path.name.split("-")[1])):
        try:
            json.loads((checkpoint / "trainer_state.json").read_bytes())
        except (OSError, ValueError):
            continue
        return checkpoint
    return None
