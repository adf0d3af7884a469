"""What earlier versions stored must open whole. The files are synthetic, and are never regenerated.

The release's weights are a placeholder, sealed like real ones.
"""

import json
import shutil
from pathlib import Path

import pytest

import vlmharden
from vlmharden.privacy.ledger import Ledger
from vlmharden.stages.inputs import read_inputs
from vlmharden.stages.session import Session

V1 = Path(__file__).parent / "v1"


def holds(loaded, stored):
    """Later versions may add fields, and may lose none."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize(
    ("kind", "file"), [("Report", "release/report.json"), ("Comparison", "comparison.json")]
)
def test_records_open_whole(kind, file):
    loaded = getattr(vlmharden, kind).read(V1 / file)
    assert holds(loaded.model_dump(mode="json"), json.loads((V1 / file).read_bytes()))


def test_a_release_verifies_and_is_pushed(cli, hub):
    assert cli("verify", V1 / "release").exit_code == 0
    assert cli("push", V1 / "release", "tester/stored").exit_code == 0
    assert cli("verify", "tester/stored").exit_code == 0


def test_settings_keep_their_meaning():
    settings = Session(config=V1 / "settings.toml").settings
    assert (settings.gate.min_reduction, settings.gate.max_recall) == (None, 0.6)
    assert settings.plugins["dp-findings-head"].epsilon == 0.5


def test_the_ledger_still_knows_its_patients(tmp_path, cohort_table):
    train = read_inputs(Session(quiet=True), cohort_table, need_training=True).parts["train"]
    ledger = Ledger(shutil.copy(V1 / "ledger.sqlite", tmp_path))
    composed = ledger.account(train.cohort.patient_hashes, train.files.keys[:0]).composed(None)
    assert (composed.runs, composed.epsilon) == (1, pytest.approx(0.5, abs=0.002))
