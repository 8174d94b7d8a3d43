"""`hf-swa` with FSDP on CPU processes. PyTorch supports that, but accelerate turns FSDP on only for GPUs."""

import sys

from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from hf_swa.commands.cli import main

initialize, train = AcceleratorState.__init__, Trainer.train


def initialize_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
    initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin


def train_sharded(trainer, *args):
    train(trainer, *args)
    assert isinstance(trainer.model, FSDPModule)


if __name__ == "__main__":
    AcceleratorState.__init__, Trainer.train = initialize_with_fsdp, train_sharded
    sys.exit(main())
