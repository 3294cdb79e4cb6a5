import os
from pathlib import Path

import pytest
import tiny
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def family_model(request):
    """A tiny model of each family in turn. Tests leave its weights alone."""
    return tiny.model(request.param)


@pytest.fixture(scope="session")
def published():
    """The folder of the publishers' benchmark files."""
    folder = Path(os.environ.get("TRACETUNE_TEST_DATA", "missing"))
    if not folder.is_dir():
        pytest.skip("TRACETUNE_TEST_DATA names no folder")
    return folder
