"""Accuracy of predicted routes: metrics, baselines and scores."""
