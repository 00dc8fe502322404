import os
import platform
import subprocess
import sys

import pytest

FAULTS_A_REPLY = """
import resource
from ragbag.client.heap import reply_parser
from ragbag.wire.framing import field_head
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.operators import LOOKUP

parse = reply_parser(pb.LookupResponse)
head = pb.LookupResponse(batch_size=7000, dims=[128]).SerializeToString() + field_head(7, 7000 * 512)
faults = []
for _ in range(20):
    LOOKUP.decode_result(parse(head.ljust(len(head) + 7000 * 512, b"x")), ("item",))
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print((faults[-1] - faults[9]) // 10)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other habits")
def test_a_large_reply_reuses_the_pages_of_the_last():
    env = {
        key: value for key, value in os.environ.items() if not key.startswith(("MALLOC_", "GLIBC_", "LD_PRE"))
    }
    faults = subprocess.check_output([sys.executable, "-c", FAULTS_A_REPLY], env=env)
    assert int(faults) < 400  # one copy is 875 pages
