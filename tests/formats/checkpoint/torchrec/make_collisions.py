"""Wrote the collisions* checkpoints, and TorchRec's own answers in collisions.json. It needs TorchRec 1.8."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.quant.embedding_modules import QuantManagedCollisionEmbeddingCollection

HERE, CPU = Path(__file__).parent, torch.device("cpu")
# Training sees more users than there are slots, so some are evicted, and fewer items, so slots stay empty.
SEEN = {"user": [n * 2**57 + n for n in range(1, 31)], "item": [0, 3, 5, -7, 1193, 2**53 + 1, 2**63 - 2]}
UNSEEN = [1, 2, 4, 2**53, 2**62 + 9]


def sorted_map(rows, **options):
    return MCHManagedCollisionModule(rows, CPU, DistanceLFU_EvictionPolicy(), 1, **options)


def hashed_map(rows):
    return HashZchManagedCollisionModule(rows, CPU, total_num_buckets=2)


def build(*, bags, order=("user", "item"), rows=(16, 12), new_map=sorted_map, device=CPU):
    config, pooling = (EmbeddingBagConfig, {"pooling": PoolingType.SUM}) if bags else (EmbeddingConfig, {})
    sizes = dict(zip(SEEN, rows, strict=True))
    configs = [
        config(name=f"t_{name}", num_embeddings=size, embedding_dim=4, feature_names=[name], **pooling)
        for name, size in sizes.items()
    ]
    maps = ManagedCollisionCollection({f"t_{name}": new_map(sizes[name]) for name in order}, configs)
    if bags:
        return ManagedCollisionEmbeddingBagCollection(EmbeddingBagCollection(configs, device=device), maps)
    return ManagedCollisionEmbeddingCollection(EmbeddingCollection(configs, device=device), maps)


def one_a_bag(ids):
    values = torch.tensor([*ids["user"], *ids["item"]])
    return KeyedJaggedTensor(list(ids), values, lengths=torch.ones(len(values), dtype=torch.int32))


def trained(module):
    for _ in range(12):
        module(
            one_a_bag({name: [ids[i] for i in torch.randint(len(ids), (8,))] for name, ids in SEEN.items()})
        )
    return module.eval()


def answers(module):
    ids = {name: ((seen + UNSEEN) * 3)[:35] for name, seen in SEEN.items()}
    found = module(one_a_bag(ids))[0]
    found = found.wait() if hasattr(found, "wait") else found
    vectors = {name: found[name] if torch.is_tensor(found[name]) else found[name].values() for name in ids}
    return {f"t_{name}": {"ids": ids[name], "vectors": vectors[name].tolist()} for name in ids}


def save_module(module, path):
    for child in module.modules():
        child._load_state_dict_post_hooks.clear()  # local functions, which pickle cannot save
    torch.save(module, path)


def save_sharded(rank, rendezvous, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    holder, sharder = torch.nn.Module(), ManagedCollisionEmbeddingCollectionSharder()
    holder.sparse = build(bags=False, device=torch.device("meta"))
    tables = {name: row_wise(compute_kernel="fused") for name in ("t_user", "t_item")}
    plan = construct_module_sharding_plan(holder.sparse, tables, sharder, 2, 2, "cpu")
    model = DistributedModelParallel(
        holder, device=CPU, plan=ShardingPlan({"sparse": plan}), sharders=[sharder]
    )
    with torch.no_grad():
        found = answers(trained(model.module.sparse))
    dcp.save(model.state_dict(), checkpoint_id=os.path.relpath(folder))
    if rank == 0:
        rendezvous.with_name("answers").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    expected = {}
    bags, sequences = trained(build(bags=True)), trained(build(bags=False))
    reordered = trained(build(bags=True, order=("item", "user"), rows=(16, 16)))
    expected |= {"sequences": answers(sequences), "reordered": answers(reordered), "bags": answers(bags)}
    torch.save(sequences.state_dict(), HERE / "collisions_sequences.pt")
    torch.save(reordered.state_dict(), HERE / "collisions_reordered.pt")
    save_module(torch.nn.ModuleDict({"sparse": bags}), HERE / "collisions_bags.pt")

    observer = torch.ao.quantization.PlaceholderObserver
    sequences.qconfig = torch.ao.quantization.QConfig(
        activation=observer.with_args(dtype=torch.float), weight=observer.with_args(dtype=torch.qint8)
    )
    quantized = QuantManagedCollisionEmbeddingCollection.from_float(sequences).eval()
    expected["quantized"] = answers(quantized)
    torch.save(quantized.state_dict(), HERE / "collisions_quantized.pt")

    hashing = build(bags=True, new_map=lambda rows: sorted_map(rows, input_hash_func=torch.remainder))
    save_module(hashing, HERE / "collisions_hash_func.pt")
    torch.save(build(bags=True, new_map=hashed_map).state_dict(), HERE / "collisions_hash_zch.pt")

    shutil.rmtree(HERE / "collisions_sharded", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = Path(scratch, "rendezvous"), HERE / "collisions_sharded"
        torch.multiprocessing.spawn(save_sharded, arguments, nprocs=2)
        expected["sharded"] = json.loads(Path(scratch, "answers").read_text())
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (HERE / "collisions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
