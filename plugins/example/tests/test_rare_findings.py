from vlmharden_rare_findings import RareFindings

from vlmharden.testing import AuditContract, audit_context


class TestContract(AuditContract):
    plugin = RareFindings


def test_it_counts_the_images_with_a_rare_mix_of_findings():
    context = audit_context(link=1.0)
    records = context.test.records
    studies = records.labels[records.first_rows].tolist()
    rare = [row for row in records.labels.tolist() if studies.count(row) <= 0.05 * len(studies)]

    [figure] = RareFindings().run(context)
    assert 0 < figure.evidence.counts.sum() == len(rare) < len(records)
    assert figure.value > 0.9
