import json
import shutil

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

import tiny
import vlmharden
from vlmharden.compute import product
from vlmharden.stages.session import Session


@pytest.fixture
def small(cohort_table, tmp_path):
    return tiny.edited_cohort(cohort_table, tmp_path / "cohort", lambda rows: rows[:20])


@pytest.fixture
def embedded(clip_folder, small, tmp_path, backbone_calls):
    """Audits, and says how many inputs went through a backbone. The cache is already warm."""

    def run(model=clip_folder, cohort=small):
        backbone_calls.clear()
        vlmharden.audit(model, cohort, audits=["retrieval"], cache=tmp_path / "cache", quiet=True)
        return sum(backbone_calls)

    assert run() > 20
    return run


def test_only_what_was_edited_is_embedded_again(embedded, small, tmp_path):
    assert embedded() == 0
    edited = tiny.edited_cohort(
        small, tmp_path / "edited", lambda rows: [*rows[1:], {**rows[0], "text": "New."}]
    )
    path = edited.parent / tiny.read_rows(edited)[3]["image"]
    ImageOps.mirror(Image.open(path)).save(path)
    assert embedded(cohort=edited) == 2


def test_a_changed_backbone_or_preprocessing_misses_and_a_changed_head_does_not(
    embedded, clip_folder, tmp_path
):
    def with_changed(name):
        folder = shutil.copytree(clip_folder, tmp_path / name)
        tensors = load_file(clip_folder / "model.safetensors")
        save_file({**tensors, name: tensors[name] + 0.01}, folder / "model.safetensors")
        return folder

    assert embedded(with_changed("vision_model.post_layernorm.bias")) == 20
    folder = with_changed("visual_projection.weight")
    assert embedded(folder) == 0
    config = folder / "preprocessor_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "image_mean": [0.4] * 3}))
    assert embedded(folder) == 20


def test_a_damaged_shard_is_redone(embedded, tmp_path):
    (shard,) = (tmp_path / "cache").glob("image-*/*.npy")
    shard.write_bytes(shard.read_bytes()[:-4] + b"\0\0\0\0")
    assert embedded() == 20


def test_only_the_owner_can_read_the_cache(embedded, tmp_path):
    assert {
        path.stat().st_mode & 0o077 for path in [tmp_path / "cache", *(tmp_path / "cache").rglob("*")]
    } == {0}


def test_texts_that_read_alike_share_one_vector_across_runs(clip_folder, tmp_path):
    session = Session(cache=tmp_path, quiet=True)
    tower = session.load_checkpoint(clip_folder).text
    texts = ["No edema.", "no  EDEMA.", "edema " * 90 + "left", "edema " * 90 + "right"]
    session.encoder.texts(tower, texts[::2])
    index = session.encoder.texts(tower, texts).index
    assert index[0] == index[1] != index[2] == index[3]


def test_the_fast_product_is_the_plain_one():
    torch.manual_seed(0)
    left, right, bias = torch.randn(33, 70).T, torch.randn(33, 9).T, torch.randn(9)
    torch.testing.assert_close(product(left, right, bias), left @ right.T + bias)
