"""The run folder and what is read from it: metrics, reports and charts. No torch here."""
