"""Takes the models of four libraries through ragbag, and compares the answers with torch's.

The libraries are not ragbag's dependencies, so this is no part of CI. Install them apart from its
environment, and without their own dependencies, which include another torch:

    pip install --no-deps --target build/libraries \\
        'torchrec==1.9.*' 'torch-rechub==0.9.*' 'deepctr-torch==0.3.*' 'recbole==1.2.*' 'pandas<3' pytz \\
        absl-py cloudpickle colorama colorlog importlib_metadata iopath joblib lightning-utilities narwhals \\
        orjson portalocker psutil pyre-extensions pyvers scikit-learn scipy tensorboard tensordict \\
        texttable threadpoolctl torchmetrics typing-inspect zipp
    PYTHONPATH=build/libraries unshare -rn python scripts/try_models [PATTERN ...]

A pattern is a glob such as 'recbole/*' or '*/DIN'. `unshare -rn` takes the network away, which this script
insists on, because deepctr-torch calls PyPI when it is imported. The exit status is 1 if ragbag loaded a
model and then answered wrongly or failed.
"""

import argparse
import fnmatch
import importlib
import socket
import sys
import warnings

import torch
from trial import try_model

LIBRARIES = ("torchrec", "rechub", "deepctr", "recbole")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*/*"], metavar="LIBRARY/MODEL")
    parser.add_argument("--time", action="store_true", help="also time ragbag and torch, on one thread")
    options = parser.parse_args()
    if any(name != "lo" for _, name in socket.if_nameindex()):
        parser.error("this process has a network. Run it under `unshare -rn`.")
    sys.argv[1:] = []  # RecBole reads them
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    faults = 0
    for library in LIBRARIES:
        if not any(fnmatch.fnmatch(library, pattern.partition("/")[0]) for pattern in options.patterns):
            continue
        for name, build in importlib.import_module(f"{library}_models").MODELS.items():
            if any(fnmatch.fnmatch(f"{library}/{name}", pattern) for pattern in options.patterns):
                faults += try_model(f"{library}/{name}", build, timed=options.time)
    return int(faults > 0)


sys.exit(main())
