import pytest
from hypothesis import HealthCheck, settings

from ragbag.kernels import cpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"ISAs: {', '.join(cpu.supported_isas())}"


@pytest.fixture(params=cpu.supported_isas())
def isa(request):
    """Runs the test once on each ISA that this machine, or its emulated build, has."""
    with cpu.use_isa(request.param):
        yield request.param
