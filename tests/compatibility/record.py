"""Records the surface of the ragbag that Python imports. Run it once for each release, and commit the file:

cd tests && python -m compatibility.record
"""

import re
import tempfile
from pathlib import Path

import torch
from compatibility import commands, protocols, python_api
from compatibility.surface import as_text
from support.server import ServerProcess

import ragbag

RELEASES = Path(__file__).with_name("releases")


def observe(folder, is_documented=lambda name, is_method: True):
    torch.manual_seed(0)
    item = torch.nn.Embedding(40, 8)
    modules = {"item": item, "tied": item, "rnn": torch.nn.LSTM(8, 8)}
    # A counter is skipped by every release, so the lists of skipped entries show their fields.
    state = torch.nn.ModuleDict(modules).state_dict() | {"step": torch.tensor(3)}
    torch.save(state, source := folder / "model.pt")
    with ServerProcess(source, "--metrics-port", 0) as server:
        surface = dict(
            [
                *python_api.names(),
                *python_api.cost_arguments(),
                *python_api.attributes(source, server.address, is_documented),
                *python_api.variables(),
                *commands.flags(),
                *commands.exit_codes(source),
                *commands.json_fields(source, server.address),
                *protocols.wire(server.address, source.stem),
                *protocols.error_reasons(),
                *protocols.metrics(server),
            ]
        )
    surface["exit codes"]["SIGTERM"] = [str(server.process.returncode)]
    return surface


def main():
    root = Path(__file__).parents[2]
    manual = "\n".join(page.read_text() for page in (root / "README.md", *root.glob("docs/*.md")))
    code = "\n".join(re.findall(r"```.*?```|`[^`\n]+`", manual, re.DOTALL))

    def is_documented(name, is_method):
        return re.search(rf"\b{name}\(" if is_method else rf"\b{name}\b", code)

    with tempfile.TemporaryDirectory() as folder:
        text = as_text(observe(Path(folder), is_documented))
    with (RELEASES / f"{ragbag.__version__}.txt").open("x") as file:  # a release's record never changes
        file.write(text)


if __name__ == "__main__":
    main()
