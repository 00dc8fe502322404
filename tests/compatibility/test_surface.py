"""Whatever a release offered is still there. Never edit a file in releases/ to make this pass."""

import pytest
from compatibility.record import RELEASES, observe
from compatibility.surface import as_text, breaks, from_text


def test_every_released_surface_is_kept(tmp_path):
    current = from_text(as_text(observe(tmp_path)))
    found = {path.stem: breaks(from_text(path.read_text()), current) for path in RELEASES.glob("*.txt")}
    assert "0.1.0" in found
    broken = [f"since {release}, {fault}" for release, faults in found.items() for fault in faults]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("current", "faults"),
    [
        ("f(): a #0 required; b =1", []),
        ("f(): a #0 =None; b #1 =1; c =2\ng(): d #0 required", []),
        ("g(): a #0 required; b =1", ["f() is gone"]),
        ("f(): a #0 required", ["f(): b is gone"]),
        ("f(): a #0 required; b =2", ["f(): b was [=1] and is now [=2]"]),
        ("f(): a required; b =1", ["f(): a was [#0 required] and is now [required]"]),
        ("f(): a #0 required; b =1; c required", ["f(): c is now required"]),
    ],
)
def test_additions_pass_and_removals_and_changes_fail(current, faults):
    assert breaks(from_text("f(): a #0 required;\n    b =1"), from_text(current)) == faults
