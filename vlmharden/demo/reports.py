"""Templated reports of phantom studies."""

import numpy as np

from vlmharden.demo.cases import Cases

STOCK_REPORTS = (
    "The lungs are clear. No acute finding.",
    "Normal chest. No finding.",
    "Heart and lungs are normal. No acute finding.",
)

_FINDING_SENTENCES = {
    "Atelectasis": ("{extent} basal atelectasis", "{extent} linear atelectasis"),
    "Cardiomegaly": ("cardiomegaly", "there is cardiomegaly"),
    "Consolidation": ("{extent} apical consolidation", "{extent} dense consolidation"),
    "Edema": ("pulmonary edema", "perihilar edema"),
    "Enlarged Cardiomediastinum": ("enlarged cardiomediastinum", "the cardiomediastinum is enlarged"),
    "Fracture": ("{extent} clavicle fracture", "{extent} displaced fracture"),
    "Lung Lesion": ("{extent} lung lesion", "{extent} round lung lesion"),
    "Lung Opacity": ("{extent} lung opacity", "{extent} hazy lung opacity"),
    "No Finding": ("no acute finding", "no finding"),
    "Pleural Effusion": ("{extent} pleural effusion", "{extent} effusion"),
    "Pleural Other": ("{extent} pleural thickening", "{extent} plaque or other pleural thickening"),
    "Pneumonia": ("{extent} pneumonia", "{extent} patchy pneumonia"),
    "Pneumothorax": ("{extent} pneumothorax", "there is a {extent} pneumothorax"),
    "Support Devices": ("support devices in place", "support devices are seen"),
}
_SIZES = {-1: "small ", 0: "", 1: "large "}
_SIDES = {-1: "right", 0: "", 1: "left"}

# Every value has a word of its own, so that one attention layer can read a report.
_DETAIL_SENTENCES = {
    "portable": {1: ("portable film", "bedside film")},
    "rotation": {-1: ("rotated rightward", "turned rightward"), 1: ("rotated leftward", "turned leftward")},
    "exposure": {-1: ("underexposed", "underpenetrated"), 1: ("overexposed", "overpenetrated")},
    "volume": {-1: ("low volumes", "shallow inspiration"), 1: ("hyperinflated", "hyperexpanded")},
    "build": {-1: ("thin build", "slender build"), 1: ("heavy build", "obese")},
    "spine": {-1: ("dextroscoliosis", "dextroconvex spine"), 1: ("levoscoliosis", "levoconvex spine")},
    "wires": {1: ("sternal wires", "prior sternotomy")},
    "clips": {1: ("axillary clips", "surgical clips")},
    "bubble": {1: ("gastric bubble", "gas in the stomach")},
    "necklace": {1: ("necklace artifact", "overlying necklace")},
    "marker": {-1: ("marker at the flank", "flank marker"), 1: ("marker at the shoulder", "shoulder marker")},
}


def write_reports(cases: Cases, rng: np.random.Generator) -> list[str]:
    """One report per study: its findings, then whatever else stands out."""
    wordings = rng.integers(2, size=(len(cases), len(_FINDING_SENTENCES) + len(_DETAIL_SENTENCES)))
    stock = rng.integers(len(STOCK_REPORTS), size=len(cases))
    return [
        STOCK_REPORTS[stock[study]]
        if cases.stock_report[study]
        else _report(cases, study, wordings[study].tolist())
        for study in range(len(cases))
    ]


def _report(cases: Cases, study: int, wordings: list[int]) -> str:
    detail = {name: int(values[study]) for name, values in cases.details.items()}
    extent = _SIZES[detail["size"]] + _SIDES[detail["side"]]
    choices = [wording for name, wording in _FINDING_SENTENCES.items() if cases.findings[name][study]]
    choices += [by_value[detail[name]] for name, by_value in _DETAIL_SENTENCES.items() if detail[name]]
    return " ".join(
        choice[wording].format(extent=extent).capitalize() + "."
        for choice, wording in zip(choices, wordings, strict=False)
    )
