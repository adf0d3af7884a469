"""`report.json`, the one record of a run, and the views of it."""
