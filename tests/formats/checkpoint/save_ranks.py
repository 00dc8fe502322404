"""One of two ranks that save a sharded model in several ways: save_ranks.py RANK FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", rank=rank, world_size=2, store=dist.FileStore(str(folder / "store"), 2))
mesh = init_device_mesh("cpu", (2,))
state = torch.load(folder / "whole.pt")
placements = {"item.weight": Shard(1), "history.weight": Replicate()}
dtensors = {
    key: distribute_tensor(value, mesh, [placements.get(key, Shard(0))]) for key, value in state.items()
}
dcp.save({"model": dtensors}, checkpoint_id=folder / "dtensor")
dcp.save(dtensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True))
own = {"count": torch.full((2, 2), float(rank))}
dcp.save({"model": dtensors, "own": own}, checkpoint_id=folder / "uncoordinated", use_collectives=False)
torch.save(dtensors, folder / f"dtensor{rank}.pt")

sharded = dict(state)
for key, dim in (("user.weight", 0), ("item.weight", 1)):
    spec = ChunkShardingSpec(dim, ["rank:0/cpu", "rank:1/cpu"])
    sharded[key] = sharded_tensor.empty(spec, state[key].shape)
    sharded[key].local_tensor().copy_(state[key].chunk(2, dim)[rank])
dcp.save(sharded, checkpoint_id=folder / "sharded")
torch.save(sharded, folder / f"sharded{rank}.pt")
dist.destroy_process_group()
