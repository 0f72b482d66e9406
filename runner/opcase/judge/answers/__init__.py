"""Outputs with several right answers: free orders, ties and thresholds."""
