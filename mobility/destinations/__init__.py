"""Next-destination prediction: EMDE and counts generate candidates, and a ranker orders them.

An item is a `city_id`. A prefix is the stays of a trip before the target, the stay to predict.
"""
