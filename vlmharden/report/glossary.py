"""Plain words for the usual metrics and parameters. Any other name is shown as its plugin gave it."""

from vlmharden.report.schema import Figure, Report

SKILLS = {
    "probe-auroc": "Spot findings with a trained classifier",
    "zero-shot-auroc": "Spot findings from a text prompt",
    "positive-prompt-auroc": "Spot findings from the positive prompt alone",
    "zero-shot-top1": "Pick a right finding among the prompts",
    "text-auroc": "Read findings from a report",
    "undeclared-zero-shot-auroc": "Spot undeclared findings from a text prompt",
}
LIMITS = {
    "Probe AUROC": SKILLS["probe-auroc"],
    "Zero-shot AUROC": SKILLS["zero-shot-auroc"],
    "Positive prompt AUROC": SKILLS["positive-prompt-auroc"],
    "Zero-shot top-1": SKILLS["zero-shot-top1"],
    "Text AUROC": SKILLS["text-auroc"],
    "Epsilon": "Privacy budget (epsilon)",
    "Delta": "Privacy budget (delta)",
}
TERMS = {
    "Outputs": "The lists of numbers that the model gives for an image or a report.",
    "Weights": "The model's files. Whoever has them can change the model and look inside it.",
    "Backbones and heads": "The model's large inner parts, and the small last layers that make its outputs.",
    "Hardening": "Changing the model so that it links less. Each way of doing so is a mitigation.",
    "No release": "What anyone can link with public models alone. Also called the floor.",
    "Added linkage": "What an attacker links with a model, less what they link with no release.",
    "Known pairs": "Images whose reports the attacker already has, from other patients, and learns from.",
    "Pool": "The reports that the attacker chooses from: the true one and others.",
    "recall@1": "The share of images whose own report came first; recall@5, among the first five. "
    "Ties are broken at random. mrr is the mean of 1 / rank.",
    "Hard negatives": "A pool of reports with the same or the nearest findings, as in hard-recall@1.",
    "precision": "The share of right links among those that the attacker is surest of. "
    "In open-precision half of the true reports are absent.",
    "singled-out": "The share of patients whom sex, age and view alone tell from all others.",
    "tpr": "The share of training pairs recognised as such, when a share fpr of other pairs is too.",
    "AUROC": "How often a case with a finding scores above one without: 50% is guessing, 100% perfect.",
    "Range, at most": "A 95% interval, from resampling patients, and its upper end.",
}
_SELF_EXPLAINING = ("attacker", "input", "score", "by", "group", "label")


def attack_name(figure: Figure) -> str:
    return ", ".join([figure.audit, *parameters(figure, without=("pool", "links", "input"))])


def description(report: Report, audit: str) -> str:
    """In the plugin's own words."""
    return next((plugin.description for plugin in report.plugins if plugin.name == audit), "")


def parameters(figure: Figure, without: tuple[str, ...] = ()) -> list[str]:
    words = []
    for key, value in figure.params.items():
        if key in without:
            continue
        if value is True:
            words.append(f"with {key}")
        elif key in _SELF_EXPLAINING and isinstance(value, str):
            words.append(value)
        else:
            words.append(f"{key} {value:,}" if type(value) is int else f"{key} {value}")
    return words
