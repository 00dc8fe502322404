import os
from pathlib import Path

import pytest

from image.dockerfile import read_stages


@pytest.fixture(scope="session")
def image():
    return read_stages(Path(os.environ["IMAGE_FOLDER"]))["image"]
