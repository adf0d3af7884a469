import pytest

from vlmharden.stages.inputs import load_cohorts
from vlmharden.stages.session import Session


@pytest.fixture
def read():
    """The cohort at a path, through the installed formats, with no image opened."""

    def read(path, settings=None):
        session = Session(settings=settings, quiet=True)
        return load_cohorts(session, path, session.settings.cohort)["test"]

    return read
