"""The findings mitigations, on random checkpoints of each layout."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import normalize

import tiny
import vlmharden
from vlmharden.prompts import Prompts
from vlmharden.stages.session import Session
from vlmharden_builtin.mitigations.dp_findings_head import DpFindingsHead
from vlmharden_builtin.mitigations.low_rank import set_low_rank

FINDINGS = ["Edema", "Pneumonia", "Fracture"]
QUICK = {"prompts.findings": FINDINGS, "dp-findings-head.steps": 3, "findings-tower.steps": 3}


def exact_rank(weight):
    """By elimination over the rationals, where no tolerance can hide a rounding error."""
    rows, rank = [[Fraction(value) for value in row] for row in weight.double().tolist()], 0
    while rows := [row for row in rows if any(row)]:
        pivot, rank = rows.pop(), rank + 1
        at = next(i for i, value in enumerate(pivot) if value)
        rows = [[a - b * row[at] / pivot[at] for a, b in zip(row, pivot, strict=True)] for row in rows]
    return rank


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("width", "scale"), [(40, 1.0), (300, 1e-4), (300, 300.0)])
def test_the_weight_is_exactly_of_low_rank_in_every_dtype(width, scale, bias):
    torch.manual_seed(0)
    layer, reads, anchors = nn.Linear(width, 30, bias=bias), *torch.randn(2, 6, width).double()
    anchors += reads
    targets = scale * torch.randn(6, 30).double()
    set_low_rank(layer, reads, anchors, targets)
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(layer.weight.to(dtype).float(), layer.weight)
    assert exact_rank(layer.weight) <= 6
    assert (layer(anchors.float()) - targets).norm() < 0.15 * targets.norm()


@pytest.fixture
def release(unlinked_table, tmp_path):
    def run(model, *mitigations, cohort=unlinked_table, **settings):
        report = vlmharden.release(
            model,
            cohort,
            tmp_path / "out",
            audits=["utility"],
            mitigations=mitigations or None,
            settings={**QUICK, **settings},
            quiet=True,
        )
        return report, Session(quiet=True).load_checkpoint(tmp_path / "out/model")

    return run


def directions(checkpoint, positive, negative):
    tower = checkpoint.text
    up, down = (
        normalize(tower.head(tower.backbone([t.ids for t in tower.tokenize(s)])))
        for s in (positive, negative)
    )
    return normalize(up - down)


@pytest.mark.parametrize("layout", ["clip", "siglip", "dual"])
@pytest.mark.parametrize("negative", ["no {label}", "a normal chest"])
def test_the_head_keeps_the_findings_directions_and_no_others(release, model_folders, layout, negative):
    settings = {
        "prompts.negative": negative,
        "prompts.extra": ["sternal wires"],
        "dp-findings-head.drift": 1e-6,
    }
    report, shipped = release(model_folders[layout], **settings)
    original = Session(quiet=True).load_checkpoint(model_folders[layout])
    prompts = Prompts(negative=negative).of(FINDINGS)
    assert (directions(original, *prompts) * directions(shipped, *prompts)).sum(1).min() > 0.9
    assert exact_rank(shipped.text.head.projection.weight) == 4
    assert shipped.identity(shipped.image) == original.identity(original.image)
    assert report.mitigations == ["dp-findings-head"]
    measured = {figure.metric for figure in report.measurements}
    assert measured >= {"text-auroc", "undeclared-zero-shot-auroc"}


def test_the_tuning_is_noised_afresh_whatever_the_seed(release, clip_folder):
    first, second = (release(clip_folder)[0].files["model.safetensors"] for _ in range(2))
    assert first != second


def test_with_no_findings_it_stops_before_embedding_and_suggests_some(
    cli, clip_folder, cohort_table, tmp_path, backbone_calls
):
    options = ["--set", "cohort.labels=[]", "--cache", tmp_path / "cache"]
    result = cli("release", clip_folder, "--cohort", cohort_table, "--out", tmp_path / "out", *options)
    assert (result.exit_code, backbone_calls) == (2, [])
    assert 'prompts.findings=["Atelectasis"' in result.stderr


def test_findings_with_no_labels_are_kept_at_no_epsilon(release, clip_folder):
    report, shipped = release(clip_folder, **{"cohort.labels": []})
    assert report.privacy.epsilon == 0
    assert exact_rank(shipped.text.head.projection.weight) == 3


@pytest.mark.parametrize("layout", ["clip", "siglip", "dual"])
def test_no_tensor_of_the_old_text_tower_ships(release, model_folders, layout, tmp_path):
    _, shipped = release(model_folders[layout], "dp-findings-head", "findings-tower")
    old, new = (load_file(f / "model.safetensors") for f in (model_folders[layout], tmp_path / "out/model"))
    text = [name for name in old if name.startswith("text_") and old[name].dim() == 2]
    assert not [name for name in text if any(torch.equal(old[name], tensor) for tensor in new.values())]
    assert all(torch.equal(old[name], new[name]) for name in old if not name.startswith("text_"))
    assert exact_rank(shipped.text.head.projection.weight) == 3
    _, found = tf.AutoModel.from_pretrained(tmp_path / "out/model", output_loading_info=True)
    assert not (found["missing_keys"] or found["unexpected_keys"])


def test_the_tower_is_the_same_whatever_the_cohort_says(release, clip_folder, cohort_table, unlinked_table):
    first, second = (
        release(clip_folder, "findings-tower", cohort=c)[0] for c in (cohort_table, unlinked_table)
    )
    assert first.files == second.files
    assert (first.privacy.epsilon, first.privacy.mechanisms) == (0, [])


def test_tuning_turns_a_poor_direction_towards_the_finding(clip_folder):
    torch.manual_seed(0)
    images, session = torch.randn(4000, 16), Session(quiet=True)
    train = tiny.pairs(tiny.records(np.arange(4000), labels=images[:, :1] > 0.5), images, images)
    context = vlmharden.MitigationContext(
        checkpoint=None,
        outline=None,
        read_training=lambda: train,
        text_features=None,
        device=session.device,
        progress=session.progress,
    )
    mitigation = DpFindingsHead()
    start = normalize(torch.ones(1, 16)).double()
    tuned = mitigation._tuned(context, start, ["finding 0"], mitigation.options.calibrate("", 4000))
    assert tuned[0, 0] > start[0, 0] + 0.2
