"""The bookkeeper. Every node folds the streams into an index, and one at a time also writes the delivery log.

Read `fold.py`, then `shift.py`, then `judgement.py`. The rest is what those call.
"""
