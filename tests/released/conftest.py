# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def written(own_folder):
    """The test's folder holds what the release wrote, and its token cache is the test's."""
    here = Path(__file__).parent
    shutil.unpack_archive(here / "written.tar.xz")
    shutil.copytree(here / "copies", "copies")
