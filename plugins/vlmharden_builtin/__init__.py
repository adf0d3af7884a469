"""The audits, mitigations, families and cohort formats that ship with vlmharden."""
