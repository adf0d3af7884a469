import numpy as np
import pytest

import tiny
from vlmharden.stages.inputs import read_inputs
from vlmharden.stages.session import Session


@pytest.fixture
def small(cohort_table, tmp_path):
    return tiny.edited_cohort(cohort_table, tmp_path / "cohort", lambda rows: rows[:20])


@pytest.fixture
def features(clip_folder):
    """The image and the text features of a whole table, through a new session."""

    def run(table, cache, **settings):
        session = Session(cache=cache, settings={f"run.{k}": v for k, v in settings.items()}, quiet=True)
        checkpoint = session.load_checkpoint(clip_folder)
        part = read_inputs(session, table, need_training=False).parts["test"]
        images = session.encoder.images(checkpoint.image, part.files)
        texts = session.encoder.texts(checkpoint.text, list(part.records.texts))
        return np.hstack([images.dense(), texts.dense()])

    return run


@pytest.fixture
def full_disk():
    """Call it with a size: until the test ends, or it is called with none, no file can grow beyond that."""
    resource = pytest.importorskip("resource")
    usual, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=usual: resource.setrlimit(resource.RLIMIT_FSIZE, (size, most))
    resource.setrlimit(resource.RLIMIT_FSIZE, (usual, most))
