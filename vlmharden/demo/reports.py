"""Templated reports of phantom studies."""

import numpy as np

from vlmharden.demo.cases import Cases

STOCK_REPORTS = (
    "The lungs are clear. No acute finding.",
    "Normal chest. No finding.",
    "Heart and lungs are normal. No acute finding.",
)

_FINDING_SENTENCES = {
    "Atelectasis": ("basal atelectasis", "linear atelectasis"),
    "Cardiomegaly": ("cardiomegaly", "there is cardiomegaly"),
    "Consolidation": ("apical consolidation", "dense consolidation"),
    "Edema": ("pulmonary edema", "perihilar edema"),
    "Enlarged Cardiomediastinum": ("enlarged cardiomediastinum", "the cardiomediastinum is enlarged"),
    "Fracture": ("clavicle fracture", "displaced fracture"),
    "Lung Lesion": ("lung lesion", "round lung lesion"),
    "Lung Opacity": ("lung opacity", "hazy lung opacity"),
    "No Finding": ("no acute finding", "no finding"),
    "Pleural Effusion": ("pleural effusion", "small effusion"),
    "Pleural Other": ("pleural thickening", "plaque or other pleural thickening"),
    "Pneumonia": ("pneumonia", "patchy pneumonia"),
    "Pneumothorax": ("pneumothorax", "there is a pneumothorax"),
    "Support Devices": ("support devices in place", "support devices are seen"),
}
# Every texture has words of its own, so that one attention layer can read a report.
_TEXTURE_SENTENCES = (
    ("apical scarring", "old scar"),
    ("calcified granuloma", "granulomatous change"),
    ("bronchiectasis", "dilated bronchi"),
    ("emphysema", "bullae"),
    ("osteopenia", "demineralised bones"),
    ("reticulation", "reticular markings"),
    ("septal lines", "septal prominence"),
    ("peribronchial cuffing", "cuffed airways"),
    ("tram tracks", "parallel shadows"),
    ("micronodules", "miliary pattern"),
    ("honeycombing", "cystic spaces"),
    ("vascular crowding", "crowded vessels"),
    ("skin fold", "overlying fold"),
    ("grid artifact", "grid stripes"),
    ("mucous plugging", "plugs"),
    ("fibrotic bands", "fibrosis"),
)


def write_reports(cases: Cases, rng: np.random.Generator) -> list[str]:
    """One report per study: its findings, then whatever else stands out."""
    wordings = rng.integers(2, size=(len(cases), len(_FINDING_SENTENCES) + len(_TEXTURE_SENTENCES)))
    stock = rng.integers(len(STOCK_REPORTS), size=len(cases))
    return [
        STOCK_REPORTS[stock[study]]
        if cases.stock_report[study]
        else _report(cases, study, wordings[study].tolist())
        for study in range(len(cases))
    ]


def _report(cases: Cases, study: int, wordings: list[int]) -> str:
    choices = [wording for name, wording in _FINDING_SENTENCES.items() if cases.findings[name][study]]
    choices += [
        wording for wording, phase in zip(_TEXTURE_SENTENCES, cases.textures[study], strict=True) if phase
    ]
    return " ".join(
        choice[wording].capitalize() + "." for choice, wording in zip(choices, wordings, strict=False)
    )
