"""What each mitigation really does to a model that links, and what the gate makes of it."""

import pytest

import vlmharden
from vlmharden import Candidate, Mechanism
from vlmharden.privacy.accounting import epsilon_of

CANDIDATES = {
    "tower": Candidate(["dp-findings-head", "findings-tower"]),
    "scrambled": Candidate(["dp-head"], {"dp-head.drift": 25, "dp-head.steps": 1}),
    "rotation": Candidate(["random-rotation"]),
    "entropy": Candidate(["entropy-head"]),
}


@pytest.fixture(scope="module")
def compared(demo, tmp_path_factory):
    source, out = demo[0], tmp_path_factory.mktemp("compared")
    comparison = vlmharden.compare(
        source / "source",
        source / "cohort/pairs.csv",
        out / "results",
        candidates=list(CANDIDATES.values()),
        audits=["retrieval", "hard-negatives", "realign", "refit", "utility"],
        settings={"run.ledger": out / "ledger.sqlite"},
        quiet=True,
    )
    return dict(
        zip(CANDIDATES, (entry.report for entry in comparison.candidates), strict=True)
    ), out / "results"


def failed(report):
    return " ".join(
        check.name for check in report.checks if check.outcome == "fail" and check.threat == "outputs"
    )


def test_the_default_is_fit_for_outputs_and_says_that_it_is_not_for_weights(demo):
    report = vlmharden.Report.read(demo[0] / "report.json")
    linkage = report.linkage["test"]
    assert report.verdicts["outputs"] == "pass" != report.verdicts["weights"]
    assert linkage.after.value < 0.4 * linkage.before.value
    assert linkage.with_weights.value > 0.9 * linkage.before.value
    assert "not for handing out weights" in " ".join(demo[1].stdout.split())
    assert report.not_run == []


def test_a_new_tower_passes_under_weights(compared):
    report = compared[0]["tower"]
    assert report.verdicts == {"outputs": "pass", "weights": "pass"}
    for metric, loss in (("zero-shot-auroc", 0.005), ("text-auroc", 0.05)):
        assert report.find("utility", metric, "after").value > report.find("utility", metric).value - loss


@pytest.mark.parametrize("name", ["rotation", "scrambled"])
def test_a_scrambled_space_fools_cosine_search_but_not_the_gate(compared, name):
    report = compared[0][name]
    assert report.find("retrieval", "recall@1", "after", pool=1000).value < 0.3
    assert "cosine" not in failed(report)
    assert "refit on the outputs" in failed(report)


def test_controls_never_pass(compared):
    assert "random-rotation" in failed(compared[0]["rotation"])
    assert "entropy-head" in failed(compared[0]["entropy"])
    assert compared[0]["entropy"].privacy.epsilon is None


def test_every_dp_run_is_composed(compared):
    first, second, public = (compared[0][name].privacy for name in ("tower", "scrambled", "rotation"))
    assert (first.composed.runs, first.composed.epsilon) == (1, first.epsilon)
    assert second.composed.runs == public.composed.runs == 2
    both = [
        Mechanism(**each.model_dump(exclude={"mitigation"}), delta=6e-6)
        for each in first.mechanisms + second.mechanisms
    ]
    assert second.composed.epsilon == pytest.approx(epsilon_of(both, 6e-6))
    assert second.composed.epsilon > second.epsilon + 0.05


def test_a_comparison_leaves_a_table_and_a_plot_and_no_weights(compared):
    assert {path.stem for path in compared[1].iterdir()} == {"comparison"}
    assert "dp-head drift=25" in (compared[1] / "comparison.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("candidate", "message"),
    [("dp-hed", "Did you mean"), ("dp-head gate.pool=5", "no option of dp-head"), ("dp-head 3", "KEY=VALUE")],
)
def test_a_bad_candidate_is_refused(cli, clip_folder, cohort_table, tmp_path, candidate, message):
    result = cli(
        "compare", clip_folder, "--cohort", cohort_table, "--out", tmp_path / "out", "--try", candidate
    )
    assert result.exit_code == 2
    assert message in result.stderr
