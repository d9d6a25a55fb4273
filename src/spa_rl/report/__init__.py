"""`report.html`: what a run learned, on one page that needs no network."""
