"""A one-rank DeepSpeed engine around an actor's model, configured as OpenRLHF configures it."""

import os
import socket
from typing import Any

import torch


def in_engine(actor: Any, stage: int) -> Any:
    """No step reaches the end of gradient accumulation, so the optimizer's update is not part of a timing."""
    import deepspeed
    from openrlhf.utils.deepspeed.deepspeed_utils import get_train_ds_config

    if not torch.distributed.is_initialized():
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = str(server.getsockname()[1])
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        deepspeed.init_distributed()
    config = get_train_ds_config(offload=False, adam_offload=False, stage=stage, zpg=1)
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1_000_000}
    optimizer = torch.optim.AdamW(actor.parameters(), fused=True)
    actor.model, *_ = deepspeed.initialize(model=actor.model, optimizer=optimizer, config=config)
    return actor
