"""Run folders and the other files that espjax reads and writes."""
