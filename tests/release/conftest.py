from pathlib import Path

import pytest

_RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/python.json"))


@pytest.fixture(params=_RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that record.py wrote at a release's commit."""
    return request.param
