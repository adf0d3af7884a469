"""Plain words for the usual metrics and parameters. Any other name is shown as its plugin gave it."""

from vlmharden.gate.threats import ON_BACKBONES, ON_OUTPUTS, WITH_OUTSIDE_ENCODER, Attacker
from vlmharden.report.schema import Figure, Report

SKILLS = {
    "probe-auroc": "Spot findings with a trained classifier",
    "zero-shot-auroc": "Spot findings from a text prompt",
    "text-auroc": "Read findings from a report",
    "undeclared-zero-shot-auroc": "Spot undeclared findings from a text prompt",
}
LIMITS = {
    "Probe AUROC": SKILLS["probe-auroc"],
    "Zero-shot AUROC": SKILLS["zero-shot-auroc"],
    "Text AUROC": SKILLS["text-auroc"],
    "Epsilon": "Privacy budget (epsilon)",
    "Delta": "Privacy budget (delta)",
}
TERMS = {
    "Outputs": "The lists of numbers that the model gives for an image or a report.",
    "Weights": "The model's files. Whoever has them can change the model and look inside it.",
    "Backbones and heads": "The model's large inner parts, and the small last layers that make its outputs.",
    "Hardening": "Changing the model so that it links less. Each way of doing so is a mitigation.",
    "Pool": "The reports that the attacker chooses from: the true one and others.",
    "recall@1": "The share of images whose own report came first; recall@5, among the first five. "
    "Ties are broken at random. mrr is the mean of 1 / rank.",
    "Hard negatives": "A pool of reports with the same or the nearest findings, as in hard-recall@1.",
    "precision": "The share of right links among those that the attacker is surest of. "
    "In open-precision half of the true reports are absent.",
    "singled-out": "The share of patients whom sex, age band and view alone tell from all others.",
    "tpr": "The share of training pairs recognised as such, when a share fpr of other pairs is too.",
    "AUROC": "How often a case with a finding scores above one without: 50% is guessing, 100% perfect.",
    "Range, at most": "A 95% interval, from resampling patients, and its upper end.",
}
_ATTACKERS = {
    "cosine search": "Takes the best match as it is",
    "realigned search": "Corrects the outputs first",
    "refit on the outputs": "Learns from the outputs",
    "refit on the backbones": "Has the weights, and learns from them",
    "image tower with an outside text encoder": "Has the weights, and brings a text model",
}
_SELF_EXPLAINING = ("attacker", "input", "score", "by", "group", "label")


def gate_attacker(figure: Figure) -> Attacker | None:
    """The gate's attacker behind a Recall@1, whatever its pool."""
    pools = (None, *([pool] if type(pool := figure.params.get("pool")) is int else []))
    attackers = (*ON_OUTPUTS, ON_BACKBONES, WITH_OUTSIDE_ENCODER)
    return next((each for each in attackers for pool in pools if each.made(figure, pool)), None)


def attack_name(figure: Figure) -> str:
    if (attacker := gate_attacker(figure)) is None:
        return ", ".join([f"Audit {figure.audit}", *parameters(figure, without=("pool", "links"))])
    known, kind = figure.params.get("known"), figure.params.get("pairs", "known")
    return _ATTACKERS.get(attacker.title, attacker.title) + (f" ({known:,} {kind} pairs)" if known else "")


def description(report: Report, audit: str) -> str:
    """In the plugin's own words."""
    return next((plugin.description for plugin in report.plugins if plugin.name == audit), "")


def is_hard(figure: Figure) -> bool:
    """Whether its pool is of hard negatives, and so must not share an axis with random pools."""
    return figure.metric.startswith("hard-") or any(figure.audit == each.hard_audit for each in ON_OUTPUTS)


def parameters(figure: Figure, without: tuple[str, ...] = ()) -> list[str]:
    words = []
    for key, value in figure.params.items():
        if key in _SELF_EXPLAINING and isinstance(value, str):
            words.append(value)
        elif key not in without:
            words.append(f"{key} {value:,}" if type(value) is int else f"{key} {value}")
    return words
