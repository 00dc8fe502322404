"""A real two-node Ray cluster on loopback. A process of its own owns it, so the tests never import Ray."""

import os
import re
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from ragbag.cluster.local_ray import LOOPBACK, OBJECT_STORE_BYTES, scratch_folder, scratch_home


class RayCluster(ExitStack):
    """A process that joins it needs `environment`."""

    def __init__(self):
        super().__init__()
        scratch = self.enter_context(scratch_folder())
        self.environment = LOOPBACK | scratch_home(scratch) | {"RAY_TMPDIR": scratch}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self._owner = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | self.environment,
                text=True,
            )
        )
        self.address, self.second_node = self._answer()

    def kill_second_node(self):
        print(file=self._owner.stdin, flush=True)
        self._answer()

    def _answer(self):
        for line in self._owner.stdout:
            if line.startswith("answer"):
                return line.split()[1:]
        raise AssertionError("the cluster's process ended")


def replicas_of(server):
    """The latest pid and node of each (shard, replica), from the server's log."""
    found = re.findall(r"shard (\d+), replica (\d+), .* serves on .*\(pid (\d+), node (\w+)\)", server.output)
    return {(int(shard), int(replica)): (int(pid), node) for shard, replica, pid, node in found}


def parents():
    """The parent of every process that has not ended."""
    table = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        if state != "Z":
            table[int(stat.parent.name)] = int(parent)
    return table


def descendants(pid):
    table, family = parents(), {pid}
    while children := {child for child, parent in table.items() if parent in family} - family:
        family |= children
    return family - {pid}


def _own_cluster():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "memory": 4 << 30}
    node["object_store_memory"] = OBJECT_STORE_BYTES
    # Ray takes about half a minute to give up on a node by default.
    quick = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 500,
        "health_check_failure_threshold": 3,
    }
    cluster = Cluster()
    try:
        cluster.add_node(**node, include_dashboard=False, _system_config=quick)
        second = cluster.add_node(**node)
        print("answer", cluster.address, second.node_id, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
            print("answer", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _own_cluster()
