"""Log analysis, reports and the dashboard."""
