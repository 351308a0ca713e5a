"""`report.html`: one self-contained page with a run's metrics, predictions and recurrent diagnostics."""
